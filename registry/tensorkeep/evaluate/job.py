"""Load a checkpoint into a model, score it, and record the result on it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from munch import Munch

from tensorkeep import configs
from tensorkeep.api.reading import leased, reading
from tensorkeep.api.registry import Registry
from tensorkeep.api.source import Source
from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.evaluate.classifier import Classification, Progress, Scores
from tensorkeep.evaluate.plugins import user_code
from tensorkeep.evaluate.watching import CLASSIFIER, Result, SetupError
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target, ref_text
from tensorkeep.weights.devices import pick_device
from tensorkeep.weights.into import load_into
from tensorkeep.weights.signature import Signature

Scorer = Callable[[torch.nn.Module, torch.device, Signature, Progress], Scores]


@dataclass(frozen=True)
class Function:
    """Scores with the user's own `function(model, device)`, which returns a dict of metrics."""

    function: Callable[..., Any]
    amp: bool = False

    def __call__(self, model: torch.nn.Module, device: torch.device, *_: object) -> Scores:
        with torch.no_grad(), torch.autocast(device.type, enabled=self.amp):
            metrics = self.function(model.eval(), device)
        if not isinstance(metrics, Mapping) or not metrics:
            raise InvalidInputError(
                f"The function returned {metrics!r:.60}. Return a dict such as {{'eval/iou': 0.7}}."
            )
        return Scores(as_floats(metrics))


@dataclass
class Job:
    """Builds its model once, from the config of the first checkpoint that it is given."""

    source: Source
    build: Callable[[Munch], torch.nn.Module]
    scorer: Scorer
    device: torch.device
    name: str = CLASSIFIER
    key: str | None = None
    _model: torch.nn.Module | None = None

    def __call__(self, ref: str, progress: Progress = None) -> Result:
        with leased(self.source, ref) as checkpoint:
            model = self._built(checkpoint)
            with user_code(f"Scoring {checkpoint}"):
                reading(self.source, checkpoint.ref, lambda s: load_into(s, model, self.key, True))
                run = Target(checkpoint.project, checkpoint.run)
                scores = self.scorer(model, self.device, signature_of(self.source, run), progress)
            recorded = self.source.record(checkpoint.ref, scores.metrics, self.name, scores.details)
        return Result(recorded, scores.metrics, scores.details or {})

    def _built(self, checkpoint: Checkpoint) -> torch.nn.Module:
        if self._model is None:
            config = reading(self.source, checkpoint.ref, lambda s: s.manifest.label.config)
            try:
                with user_code(f"Moving the model to {self.device}"):
                    self._model = self.build(configs.as_munch(config)).to(self.device)
            except TensorkeepError as error:
                raise SetupError(str(error)) from error
        return self._model


def signature_of(source: Source, run: Target) -> Signature:
    return Signature.from_dict(source.runs(run)[0].signature or {})


def score_checkpoint(
    registry: Registry,
    ref: str | Checkpoint,
    model: torch.nn.Module,
    data: str | os.PathLike[str],
    *,
    input: str | None = None,
    label: str = "label",
    device: str | torch.device = "cpu",
) -> Result:
    """Load the checkpoint into a classifier, score it on an HDF5 file, and record the result."""
    scorer = Classification(data, input, label)
    return Job(registry._source, lambda _: model, scorer, pick_device(device))(ref_text(ref))
