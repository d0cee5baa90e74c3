"""Keeping a hold on any backend for the length of a `with` block."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tensorkeep.backend.interface import Backend, Holds
from tensorkeep.errors import ConflictError, UnavailableError
from tensorkeep.periodic import held
from tensorkeep.records import Checkpoint
from tensorkeep.settings import this_actor
from tensorkeep.store.layout import new_id
from tensorkeep.tasks import entered_aside


def holding(
    holds: Holds, hold: str, retake: Callable[[], object] = lambda: None
) -> AbstractContextManager[None]:
    """Renew a hold that was just taken, and release it afterwards. `retake` follows a lapse."""
    return entered_aside(held(lambda: holds.renew(hold) or retake(), lambda: holds.release(hold)))


def leased(holds: Holds, ref: str, holder: str = "") -> AbstractContextManager[Checkpoint]:
    """`holder` is who a plan says has the lease; by default this process."""
    return entered_aside(_leased(holds, ref, holder))


@contextmanager
def _leased(holds: Holds, ref: str, holder: str) -> Iterator[Checkpoint]:
    hold, holder = new_id(), holder or f"{this_actor().name} (pid {os.getpid()})"
    checkpoint = holds.lease(hold, ref, holder)
    with holding(holds, hold, lambda: holds.lease(hold, checkpoint.ref, holder)):
        yield checkpoint


def leased_if_possible(
    backend: Backend, ref: str, stack: ExitStack, holder: str = ""
) -> Checkpoint:
    """Leased until `stack` closes; but where nothing can be written, reads go unleased."""
    try:
        return stack.enter_context(leased(backend.holds, ref, holder))
    except (UnavailableError, ConflictError):
        return backend.checkpoints.get(ref)
