"""Load a checkpoint into a model, score it, and record the result on it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from munch import Munch

from tensorkeep import configs
from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import leased
from tensorkeep.backend.reads import reading
from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.evaluate.classifier import Classification
from tensorkeep.evaluate.inference import Amp, inference
from tensorkeep.evaluate.labelled_file import BATCH_SIZE
from tensorkeep.evaluate.scores import Scores
from tensorkeep.evaluate.segmentation import Segmentation
from tensorkeep.evaluate.user_functions import build_model, find_function, user_code
from tensorkeep.evaluate.watcher import BUILT_IN, Scored, SetupError
from tensorkeep.evaluate.worst_cases import attach
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target, ref_text
from tensorkeep.tasks import Progress
from tensorkeep.weights.devices import pick_device
from tensorkeep.weights.load.into_module import load_into
from tensorkeep.weights.signature import Signature

Scorer = Callable[[torch.nn.Module, torch.device, Signature, Progress | None], Scores]


@dataclass(frozen=True)
class FunctionScorer:
    """Scores with the user's own `function(model, device)`, which returns a dict of metrics."""

    function: Callable[..., Any]
    amp: Amp = False

    def __call__(self, model: torch.nn.Module, device: torch.device, *_: object) -> Scores:
        with inference(model, device, self.amp):
            metrics = self.function(model, device)
        if not isinstance(metrics, Mapping) or not metrics:
            raise InvalidInputError(
                f"The function returned {metrics!r:.60}. Return a dict such as {{'eval/iou': 0.7}}."
            )
        return Scores(as_floats(metrics))


@dataclass
class Evaluator:
    """Scores the checkpoint that it is called with, and records the result under `name`.

    The model is built once, from the config of the first checkpoint, and then reused.
    """

    backend: Backend
    build: Callable[[Munch], torch.nn.Module]
    scorer: Scorer
    device: torch.device
    name: str = BUILT_IN
    key: str | None = None
    _model: torch.nn.Module | None = None

    def __call__(self, ref: str, progress: Progress | None = None) -> Scored:
        with leased(self.backend.holds, ref) as checkpoint:
            scores = self._score(self.load(checkpoint), checkpoint, progress)
            details = dict(scores.details or {})
            if scores.arrays:
                details["attachment"] = attach(self.backend, checkpoint, scores.arrays)
            recorded = self.backend.checkpoints.record(
                checkpoint.ref, scores.metrics, self.name, details
            )
        return Scored(recorded, scores.metrics, details)

    def load(self, checkpoint: Checkpoint) -> torch.nn.Module:
        model = self._model_for(checkpoint)
        with user_code(f"Loading {checkpoint}"):
            reading(self.backend, checkpoint.ref, lambda s: load_into(s, model, self.key, True))
        return model

    def rehearse(self, checkpoint: Checkpoint, progress: Progress | None) -> None:
        """Score a new model without the checkpoint's weights, to test the job. Records nothing."""
        self.drop_model()
        self._score(self._model_for(checkpoint), checkpoint, progress)

    def drop_model(self) -> None:
        """Forget the model, so that it is built again for the next checkpoint."""
        self._model = None

    def _score(
        self, model: torch.nn.Module, checkpoint: Checkpoint, progress: Progress | None
    ) -> Scores:
        now = self.backend.checkpoints.get(checkpoint.ref)  # It may have been renamed meanwhile.
        signature = _signature_of(self.backend, Target(now.project, now.run))
        with user_code(f"Scoring {checkpoint}"):
            return self.scorer(model, self.device, signature, progress)

    def _model_for(self, checkpoint: Checkpoint) -> torch.nn.Module:
        if self._model is None:
            config = reading(self.backend, checkpoint.ref, lambda s: s.manifest.label.config)
            try:
                with user_code(f"Moving the model to {self.device}"):
                    self._model = self.build(configs.as_munch(config)).to(self.device)
            except TensorkeepError as error:
                raise SetupError(str(error)) from error
        return self._model


def _signature_of(backend: Backend, run: Target) -> Signature:
    return Signature.from_dict(backend.runs.find(run)[0].signature or {})


def data_scorer(
    data: str | os.PathLike[str],
    input: str | None = None,
    label: str = "label",
    batch_size: int | None = None,
    amp: Amp = False,
) -> Classification | Segmentation:
    """The scoring that suits the file's labels."""
    by_class = Classification(data, input, label, batch_size or BATCH_SIZE, amp)
    return Segmentation(by_class.file, batch_size, amp) if by_class.file.holds_masks() else by_class


def set_up(
    backend: Backend,
    run: Target,
    model: str,
    scoring: Classification | Segmentation | str,
    device: str,
    key: str | None,
    amp: Amp,
) -> Evaluator:
    """Import the user's functions and check the data, so that a mistake shows before any scoring.

    `model` is a `pkg.mod:function`, and so is `scoring` unless it is from `data_scorer`.
    """
    chosen, build = pick_device(device), partial(build_model, find_function(model))
    if isinstance(scoring, str):
        scorer = FunctionScorer(find_function(scoring), amp)
        return Evaluator(backend, build, scorer, chosen, scoring, key)
    scoring.check(_signature_of(backend, run))
    return Evaluator(backend, build, scoring, chosen, key=key)


def score_checkpoint(
    registry: Registry, ref: str | Checkpoint, model: torch.nn.Module, data: str | os.PathLike[str]
) -> Scored:
    """Load the checkpoint into the model, score it on an HDF5 file, and record the result."""
    scorer, cpu = data_scorer(data), torch.device("cpu")
    return Evaluator(backend_of(registry), lambda _: model, scorer, cpu)(ref_text(ref))
