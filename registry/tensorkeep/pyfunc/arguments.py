"""From what MLflow was given to the arguments of a model."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate.inputs import model_input
from tensorkeep.weights.signature import Signature


def arguments(
    data: Any, model: nn.Module, signature: Signature | None, device: torch.device
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """The model's first argument, unless all go by name, and its keywords."""
    first, named = _split(_by_field(data), model, signature)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    # JSON does not tell 1 from 1.0, so whole numbers are indices only if the model looks some up.
    has_indices = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in model.modules())

    def tensor(batch: Any) -> torch.Tensor:
        array = _numbers(batch)
        kinds = {"b": torch.bool, "i": torch.int64 if has_indices else dtype}
        return torch.from_numpy(array.copy()).to(device, kinds.get(array.dtype.kind, dtype))

    positional = [
        _preprocessed(batch, signature).to(device, dtype) if signature else tensor(batch)
        for batch in first
    ]
    return positional, {name: tensor(batch) for name, batch in named.items()}


def _by_field(data: Any) -> Any:
    """Records and columns of arrays as a dict of batches, and a table of numbers as one batch."""
    if isinstance(data, pd.DataFrame):
        if all(map(pd.api.types.is_numeric_dtype, data.dtypes)):
            return data.to_numpy(np.float64 if data.dtypes.nunique() > 1 else None)
        return {name: column.tolist() for name, column in data.items()}
    if isinstance(data, list) and data and all(isinstance(each, Mapping) for each in data):
        if any(each.keys() != data[0].keys() for each in data):
            raise InvalidInputError("The records differ in their fields. Give each the same ones.")
        return {name: [each[name] for each in data] for name in data[0]}
    return data


def _split(
    data: Any, model: nn.Module, signature: Signature | None
) -> tuple[list[Any], dict[str, Any]]:
    """The batch for the first argument, if any, and the others by name."""
    if not isinstance(data, Mapping):
        return [data], {}
    named = {str(name): batch for name, batch in data.items()}
    if signature is None:
        parameters = inspect.signature(model.forward).parameters
        if len(named) == 1 and not named.keys() & parameters:
            return list(named.values()), {}
        return [], named
    if signature.input not in named:
        raise InvalidInputError(
            f"The input has no field {signature.input!r}, which the signature names. Its fields "
            f"are: {', '.join(named) or 'none'}."
        )
    return [named.pop(signature.input)], named


def _preprocessed(batch: Any, signature: Signature) -> torch.Tensor:
    """Each sample as `tensorkeep eval` would feed it. They may differ in size until resized."""
    samples = [_numbers(sample) for sample in batch] if np.iterable(batch) else []
    if not samples:
        raise InvalidInputError("The input holds no samples. Give a batch, with the sample first.")
    shape = samples[0].shape
    is_image = signature.layout or signature.size
    # The rows of one colour image would pass for narrow grey images, and be resized.
    if is_image and len(shape) == 2 and shape[1] in (1, 3, 4) and shape != signature.size:
        raise InvalidInputError(
            f"The input looks like one image, of shape {(len(samples), *shape)}. Give a batch, "
            "with the sample first."
        )
    return torch.stack([model_input(sample, signature) for sample in samples])


def _numbers(value: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(value)
    if array.dtype == object:  # Parquet gives arrays of arrays.
        array = np.array([_numbers(each) for each in array] if array.ndim else None)
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(f"The input holds {value!r:.60}, but the model takes only numbers.")
    return array
