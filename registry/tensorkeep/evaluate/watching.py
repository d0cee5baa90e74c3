"""Score each checkpoint of a run as it appears, alone or beside other watchers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorkeep.api.direct import Direct
from tensorkeep.api.reading import holding
from tensorkeep.api.source import Source
from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.maintenance import prune
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.settings import lifetime
from tensorkeep.store.layout import new_id

log = logging.getLogger("tensorkeep")

CLASSIFIER = "eval"
"""The name of the built-in evaluation. That of a user's function is its `pkg.mod:function`."""
_OUTAGE_SECONDS = 600


class SetupError(InvalidInputError):
    """The job is at fault, not the checkpoint that it was given."""


@dataclass(frozen=True)
class Result:
    checkpoint: Checkpoint
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


@contextmanager
def watching(source: Source, run: Target, name: str) -> Iterator[None]:
    """While this lasts, the run's checkpoints are kept until they have that evaluation."""
    hold = new_id()
    register = partial(source.watch, hold, run, name)
    # A watcher is often started together with its training, and may be the quicker.
    start, warned = time.monotonic(), False
    while True:
        try:
            register()
            break
        except NotFoundError as error:
            if time.monotonic() - start > lifetime() / 2:
                raise
            if not warned:
                log.warning("%s Waiting %.0f s for the run to start.", error, lifetime() / 2)
            warned = True
            time.sleep(0.05)
    with holding(source, hold, register):
        yield


def results(
    source: Source, run: Target, name: str, score: Callable[[str], Result]
) -> Iterator[Result]:
    """Until the run has ended and all is scored. Call it while `watching`."""
    reached, idle = time.monotonic(), 0
    while True:
        hold, result = new_id(), None
        try:
            checkpoint, finished = source.claim(hold, run, name)
            if checkpoint:
                with holding(source, hold):
                    result = _scored(source, checkpoint, name, score)
                _prune(source, run)
            reached = time.monotonic()
        except UnavailableError as error:
            if time.monotonic() - reached > _OUTAGE_SECONDS:
                raise
            log.warning("%s Trying again.", error)
            time.sleep(lifetime() / 12)
            continue
        if finished:
            return
        if result:
            idle = 0
            yield result
        else:
            idle += 1
            time.sleep(min(0.05 * idle, 2))


def _scored(
    source: Source, checkpoint: Checkpoint, name: str, score: Callable[[str], Result]
) -> Result | None:
    try:
        return score(checkpoint.ref)
    except (SetupError, UnavailableError):
        raise
    except TensorkeepError as error:
        with suppress(NotFoundError):  # Someone removed it for good meanwhile.
            failed = source.record(checkpoint.ref, {}, name, error=str(error))
            return Result(failed, error=str(error))
        return None


def _prune(source: Source, run: Target) -> None:
    """Apply the run's policy to what was spared for a score: no later save may come to do it."""
    if isinstance(source, Direct):
        source.mirror.wake()
        try:
            prune.routine(source.vault, run, source.mirror.registered)
        except TensorkeepError as error:
            log.warning("%s was not pruned: %s", run, error)
