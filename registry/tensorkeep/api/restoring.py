"""`Run.restore`: a checkpoint that cannot be used is an error that names one that can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tensorkeep.api.reading import reading
from tensorkeep.api.source import Source
from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.weights.restoring import Restore, SlimmedError
from tensorkeep.weights.stored import Stored


def restore(source: Source, run: Target, state: Any, ref: str | None) -> Checkpoint | None:
    if ref is None and not source.checkpoints(run):
        return None

    def load(stored: Stored) -> Checkpoint:
        plan = Restore(stored, state)
        plan.apply(plan.read())
        return stored.checkpoint

    with explained(source, ref or str(run), partial(Restore, state=state)):
        return reading(source, ref or str(run), load)


@contextmanager
def explained(source: Source, ref: str, plan: Callable[[Stored], Restore]) -> Iterator[None]:
    try:
        yield
    except CorruptError as error:
        remedy = _remedy(source, source.get(ref), plan)
        raise CorruptError(f"{error} {remedy}") from error
    except SlimmedError as error:
        failed = source.get(ref)
        raise MismatchError(
            f"Cannot restore {failed}: {error}. Leave that entry out, or `undelete` the checkpoint "
            f"while its optimizer state is in the trash. {_remedy(source, failed, plan)}"
        ) from error


def _remedy(source: Source, failed: Checkpoint, plan: Callable[[Stored], Restore]) -> str:
    run = Target(failed.project, failed.run)
    for other in reversed(source.checkpoints(run)):
        if other.id != failed.id:
            with suppress(CorruptError, MismatchError, NotFoundError):
                reading(source, other.ref, lambda stored: plan(stored).read())
                return f"The newest usable one is {other}: restore(state, {other.ref!r})."
    return f"No other checkpoint of {run} is usable."
