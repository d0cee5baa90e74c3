"""Score each checkpoint of a run as it appears, alone or beside other watchers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import holding
from tensorkeep.backend.names import Followed
from tensorkeep.errors import (
    CorruptError,
    InvalidInputError,
    MismatchError,
    NotFoundError,
    UnavailableError,
)
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.settings import lifetime
from tensorkeep.store.layout import new_id

log = logging.getLogger("tensorkeep")

BUILT_IN = "eval"
"""The name of the built-in evaluation. One by a user's function is named `pkg.mod:function`."""
UNSCORABLE = (CorruptError, InvalidInputError, MismatchError, NotFoundError)
"""The errors that a checkpoint can cause."""
_OUTAGE_SECONDS = 600


class SetupError(InvalidInputError):
    """The job is at fault, not the checkpoint that it was given."""


@dataclass(frozen=True)
class Scored:
    """The outcome for one checkpoint: its scores, or the error that prevented them."""

    checkpoint: Checkpoint
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


@contextmanager
def watching(backend: Backend, run: Target, name: str) -> Iterator[None]:
    """During the block, keep the run's checkpoints until they have the evaluation `name`."""
    hold = new_id()
    # A watcher is often started together with the training, so the run may not exist yet.
    start, warned = time.monotonic(), False
    while True:
        try:
            backend.holds.watch(hold, run, name)
            break
        except NotFoundError as error:
            if time.monotonic() - start > lifetime() / 2:
                raise
            if not warned:
                log.warning("%s Waiting %.0f s for the run to start.", error, lifetime() / 2)
            warned = True
            time.sleep(0.05)
    followed = Followed(backend.runs, run)
    with holding(backend.holds, hold, lambda: backend.holds.watch(hold, followed.look(), name)):
        yield


def results(
    backend: Backend,
    run: Target,
    name: str,
    score: Callable[[str], Scored],
    until_finished: bool = False,
) -> Iterator[Scored]:
    """Claim and score checkpoints until the run has ended and none is left.

    With `until_finished`, a run that ended in any other way is expected to resume. Call it inside
    `watching`.
    """
    reached, idle, followed = time.monotonic(), 0, Followed(backend.runs, run)
    while True:
        hold, result = new_id(), None
        try:
            run = followed.look()
            # Asked first, or the run could save once more and finish between the two questions.
            may_leave = not until_finished or backend.runs.find(run)[0].status == "finished"
            checkpoint, finished = backend.holds.claim(hold, run, name)
            if checkpoint:
                with holding(backend.holds, hold):
                    result = _scored(backend, checkpoint, name, score)
            reached = time.monotonic()
        except NotFoundError:
            if followed.look() == run:
                raise
            continue  # It was renamed between two questions.
        except UnavailableError as error:
            if time.monotonic() - reached > _OUTAGE_SECONDS:
                raise
            log.warning("%s Trying again.", error)
            time.sleep(lifetime() / 12)
            continue
        if finished and may_leave:
            return
        if result:
            idle = 0
            yield result
        else:
            idle += 1
            time.sleep(min(0.05 * idle, 2))


def _scored(
    backend: Backend, checkpoint: Checkpoint, name: str, score: Callable[[str], Scored]
) -> Scored | None:
    """Score a claimed checkpoint, or record its failure. None if it no longer exists."""
    try:
        return score(checkpoint.ref)
    except SetupError as error:
        raise SetupError(
            f"{str(error).strip()}\nThe watcher has stopped, and {checkpoint} does not count as "
            "failed. Mend the cause and start it again: until then, the run's policy may remove "
            "checkpoints that have no score."
        ) from error
    except UNSCORABLE as error:
        with suppress(NotFoundError):  # Someone removed it for good meanwhile.
            failed = backend.checkpoints.record(checkpoint.ref, {}, name, error=str(error))
            return Scored(failed, error=str(error))
        return None
