"""What the callbacks of Lightning and Transformers have in common: rank 0 alone holds the run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from tensorkeep.api.registry import Registry
from tensorkeep.api.run import Run
from tensorkeep.api.starting import start
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.maintenance.by_hand import check_keep
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep
from tensorkeep.weights.signature import Signature

__all__: list[str] = []

T = TypeVar("T")


@dataclass
class WantedRun:
    """The arguments of `start_run`, kept until the training starts."""

    registry: Registry
    target: Target
    config: Any
    keep: Keep | None
    resume: bool
    signature: Signature | None

    def __post_init__(self) -> None:
        check_keep(self.keep)

    def start(self, config: Any, mlflow_run: tuple[str, str] | None = None) -> Run:
        """`config` is the framework's own, which counts if none was given."""
        direct, (project, name) = self.registry._direct, (self.target.project, self.target.run)
        config = config if self.config is None else self.config
        options = config, self.keep, self.resume, self.signature
        return Run(direct, start(direct.vault, name, project, *options, active=mlflow_run))

    def latest(self) -> Checkpoint | None:
        """The checkpoint that `resume` continues from."""
        try:
            saved = self.registry.checkpoints(str(self.target)) if self.resume else []
        except NotFoundError:
            return None
        return self.registry.get(str(self.target)) if saved else None


def from_every_rank(value: T) -> list[T]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Frameworks pass text and arrays to their loggers too."""
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        with suppress(InvalidInputError):
            numbers |= as_floats({name: value})
    return numbers
