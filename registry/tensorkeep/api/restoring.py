"""`Run.restore`: a checkpoint that cannot be used is an error that names one that can."""

from contextlib import suppress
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
        Restore(stored, state).apply()
        return stored.checkpoint

    try:
        return reading(source, ref or str(run), load)
    except CorruptError as error:
        remedy = _remedy(source, source.get(ref or str(run)), state)
        raise CorruptError(f"{error} {remedy}") from error
    except SlimmedError as error:
        failed = source.get(ref or str(run))
        raise MismatchError(
            f"Cannot restore {failed}: {error}. Leave that entry out, or `undelete` the checkpoint "
            f"while its optimizer state is in the trash. {_remedy(source, failed, state)}"
        ) from error


def _remedy(source: Source, failed: Checkpoint, state: Any) -> str:
    run = Target(failed.project, failed.run)
    for other in reversed(source.checkpoints(run)):
        if other.id != failed.id:
            with suppress(CorruptError, MismatchError, NotFoundError):
                reading(source, other.ref, lambda stored: Restore(stored, state).read())
                return f"The newest usable one is {other}: restore(state, {other.ref!r})."
    return f"No other checkpoint of {run} is usable."
