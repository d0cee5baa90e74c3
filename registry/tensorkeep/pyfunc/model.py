"""A downloaded folder as a model that predicts. It needs no registry."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mlflow.exceptions import MlflowException

from tensorkeep import configs
from tensorkeep.errors import TensorkeepError, advice_for_commands
from tensorkeep.evaluate.outputs import class_scores
from tensorkeep.evaluate.user_functions import build_model, find_function, user_code
from tensorkeep.pyfunc.arguments import arguments
from tensorkeep.pyfunc.results import as_arrays
from tensorkeep.pyfunc.weights_file import load_file_into
from tensorkeep.store import tree
from tensorkeep.tracking import model_folder
from tensorkeep.weights.devices import pick_device
from tensorkeep.weights.signature import Signature


class ServedModel:
    """Builds the model and loads its weights, as `tensorkeep eval` does."""

    def __init__(self, path: str, builder: str, device: str) -> None:
        folder = Path(path)
        config = tree.loads((folder / model_folder.BUILDER_CONFIG).read_text())
        described = folder / model_folder.SIGNATURE
        with _for_mlflow():
            self._signature = (
                Signature.from_dict(json.loads(described.read_bytes()))
                if described.exists()
                else None
            )
            self._device = pick_device(device)
            self._model = build_model(find_function(builder), configs.as_munch(config))
            with user_code("Loading the weights"):
                load_file_into(folder / model_folder.WEIGHTS, self._model.to(self._device))
        self._model.eval()

    def get_raw_model(self) -> torch.nn.Module:
        return self._model

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """The model's output for a batch, with arrays in place of tensors."""
        signature = self._signature
        with _for_mlflow(), torch.no_grad():
            with user_code("Reading the input"):
                positional, named = arguments(data, self._model, signature, self._device)
            with user_code("The model"):
                output = self._model(*positional, **named)
            if signature and signature.output is not None:
                output = class_scores(output, signature.output)
        return as_arrays(output)


@contextmanager
def _for_mlflow() -> Iterator[None]:
    """MLflow's server passes on the messages of its own errors only."""
    try:
        with advice_for_commands():
            yield
    except TensorkeepError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from error
