"""What the callbacks of Lightning and Transformers have in common: rank 0 alone holds the run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from tensorkeep.api.registry import Registry, backend_of
from tensorkeep.api.run import Run
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.metrics.values import as_floats, leaves
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep, check_keep
from tensorkeep.training.start import start
from tensorkeep.training.stop_request import StopOn, StopRequest, parse_signals
from tensorkeep.weights.signature import Signature

T = TypeVar("T")


@dataclass
class RunOptions:
    """The arguments of `start_run`, kept until the training starts."""

    registry: Registry
    target: Target
    config: Any
    keep: Keep | None
    resume: bool
    signature: Signature | None

    def __post_init__(self) -> None:
        check_keep(self.keep)

    def start(
        self, config: Any, stopping: "Stopping", mlflow_run: tuple[str, str] | None = None
    ) -> Run:
        """Start the run. `config` is the framework's own, which is used if the user gave none."""
        config = config if self.config is None else self.config
        options = self.target.run, self.target.project, config, self.keep, self.resume
        backend = backend_of(self.registry)
        return Run(start(backend, *options, self.signature, stopping.request, False, mlflow_run))

    def latest(self) -> Checkpoint | None:
        """The checkpoint that `resume` continues from."""
        try:
            saved = self.registry.checkpoints(str(self.target)) if self.resume else []
        except NotFoundError:
            return None
        return self.registry.get(str(self.target)) if saved else None


class Stopping:
    """A callback's `stop_on`. Every rank listens, although only rank 0 holds the run."""

    def __init__(self, stop_on: StopOn) -> None:
        self.signals = parse_signals(stop_on)
        self.request: StopRequest | None = None
        self._ranks = Ranks()

    def begin(self) -> None:
        """Every rank calls this."""
        self.end()
        if self.signals:
            self.request = StopRequest(self.signals)
            self._ranks = Ranks.of_process_group()

    def asked(self) -> bool:
        """Every rank calls this, and all get the same answer."""
        return self.request is not None and self.request.check(self._ranks)

    def end(self) -> None:
        request, self.request = self.request, None
        ranks, self._ranks = self._ranks, Ranks()
        ranks.close()
        if request:
            request.close()


def from_every_rank(value: T) -> list[T]:
    """Gather a value from each rank. Every rank must call this, so it is also a barrier."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that `log` takes. Frameworks pass text and matrices to loggers too."""
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        with suppress(InvalidInputError):
            for path, leaf in leaves(name, value):
                with suppress(InvalidInputError):
                    numbers |= as_floats({path: leaf})
    return numbers
