"""`Run.restore`: a checkpoint that cannot be used is an error that names one that can."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import leased
from tensorkeep.backend.reads import reading
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.distributed.reshard import RankRestore
from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.signals import Until, postponed
from tensorkeep.weights.load.into_state import Restore, SlimmedError
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

log = logging.getLogger("tensorkeep")


def can_resume(backend: Backend, run: Target) -> bool:
    """Whether it has a checkpoint. Warns if it has lost them all, as to `best_runs`."""
    if backend.checkpoints.find(run):
        return True
    if any(event.action == "remove" for event in backend.retention.audit(run, 1000)):
        try:
            backend.checkpoints.get(str(run))
        except NotFoundError as error:
            log.warning("Nothing was restored, so training starts over. %s", error)
    return False


def restore(backend: Backend, run: Target, state: Any, ref: str | None) -> Checkpoint | None:
    if ref is None and not can_resume(backend, run):
        return None

    def load(stored: StoredCheckpoint) -> Checkpoint:
        plan = Restore(stored, state)
        values = plan.read()
        with postponed(Until.SECOND_CTRL_C):
            plan.apply(values)
        return stored.checkpoint

    with _with_remedy(backend, ref or str(run), partial(Restore, state=state)):
        return reading(backend, ref or str(run), load, Until.CTRL_C)


def restore_together(
    backend: Backend, ranks: Ranks, run: Target, state: Any, ref: str | None
) -> Checkpoint | None:
    """No rank changes anything until all have read and checked what they need."""
    plan = partial(RankRestore, state=state, rank=ranks.rank)

    def choose() -> Checkpoint | None:
        if ref is None and not can_resume(backend, run):
            return None
        return stack.enter_context(leased(backend.holds, ref or str(run)))

    def checked(stored: StoredCheckpoint) -> Callable[[], None]:
        restore = plan(stored)
        return partial(restore.apply, restore.read(), partial(ranks.all, "restore"))

    def read(ref: str) -> Callable[[], None]:
        with _with_remedy(backend, ref, plan):
            return reading(backend, ref, checked, Until.CTRL_C)

    with ExitStack() as stack:
        if checkpoint := ranks.lead("restore", choose):
            apply = ranks.all("restore", partial(read, checkpoint.ref))
            with postponed(Until.SECOND_CTRL_C):
                apply()
        return checkpoint


@contextmanager
def _with_remedy(
    backend: Backend, ref: str, plan: Callable[[StoredCheckpoint], Restore]
) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        remedy = _remedy(backend, backend.checkpoints.get(ref), plan)
        raise CorruptError(f"{error} {remedy}") from error
    except SlimmedError as error:
        failed = backend.checkpoints.get(ref)
        raise MismatchError(
            f"Cannot restore {failed}: {error}. Leave that entry out, or `undelete` the checkpoint "
            f"while its optimizer state is in the trash. {_remedy(backend, failed, plan)}"
        ) from error


def _remedy(
    backend: Backend, failed: Checkpoint, plan: Callable[[StoredCheckpoint], Restore]
) -> str:
    run = Target(failed.project, failed.run)
    for other in reversed(backend.checkpoints.find(run)):
        if other.id != failed.id:
            with suppress(CorruptError, MismatchError, NotFoundError):
                reading(backend, other.ref, lambda stored: plan(stored).read(), Until.CTRL_C)
                return f"The newest usable one is {other}: restore(state, {other.ref!r})."
    return f"No other checkpoint of {run} is usable."
