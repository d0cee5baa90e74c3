"""Storing the mean of several checkpoints as a checkpoint of a run."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from tensorkeep.backend.interface import Backend, RunHandle
from tensorkeep.backend.leases import holding, leased
from tensorkeep.backend.reads import damaged, open_stored, with_key
from tensorkeep.errors import (
    ConflictError,
    CorruptError,
    InvalidInputError,
    NotFoundError,
    advice,
)
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.store.draft import Draft, again_if_expired
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import Label
from tensorkeep.tasks import check_abandoned
from tensorkeep.weights.average.alignment import align
from tensorkeep.weights.average.draft import averaged
from tensorkeep.weights.average.scratch import Scratch
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint


def average(
    backend: Backend,
    refs: Sequence[str],
    target: Target,
    weights: Iterable[float] | None,
    key: str | None,
) -> Checkpoint:
    if not refs:
        raise InvalidInputError(
            "There is nothing to average. Name checkpoints, as in ['run@100', 'run@200']."
        )
    shares = [1.0] * len(refs) if weights is None else _checked(weights, len(refs))
    _next_step(backend, target, 0)  # A run that would be refused is refused before the work.
    with ExitStack() as stack:
        found, keys = {}, {}
        for ref in dict.fromkeys(refs):
            check_abandoned()
            source, keys[ref] = with_key(backend, ref, key)
            found[ref] = stack.enter_context(leased(backend.holds, source))
        parents = [found[ref] for ref in refs]
        last = _opened(backend, parents[-1])
        earlier = ((_opened(backend, found[ref]), keys[ref]) for ref in refs[:-1])
        alignment = align(earlier, last, keys[refs[-1]])
        draft = averaged(alignment, shares, stack.enter_context(Scratch()))
        run, checkpoint = again_if_expired(
            lambda: _store(backend, target, draft, last.manifest.label, parents)
        )
    backend.runs.end(run, "finished")
    return checkpoint


def _checked(weights: Any, count: int) -> list[float]:
    name = advice(python="`weights`", command="--weight")
    try:
        listed = [*weights]
        if isinstance(weights, bytes | Mapping) or any(isinstance(w, str | bytes) for w in listed):
            raise TypeError
        numbers = [float(each) for each in listed]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InvalidInputError(
            f"{name} takes a number for each checkpoint, such as [1, 2, 1]; got {weights!r:.80}."
        ) from None
    if len(numbers) != count:
        raise InvalidInputError(
            f"{name} needs as many numbers as there are checkpoints, {count}, and got "
            f"{len(numbers)}. Leave it out for all to count alike."
        )
    if not (any(numbers) and all(0 <= each < math.inf for each in numbers)):
        raise InvalidInputError(
            f"{name} takes finite numbers that are not negative and not all 0; got {numbers!r:.80}."
        )
    # Scaling by a power of two rounds nothing, and keeps extreme numbers from overflowing.
    exponent = math.frexp(max(numbers))[1] - 1
    return [math.ldexp(each, -exponent) for each in numbers]


def _next_step(backend: Backend, target: Target, wanted: int) -> int:
    """A step after those that the run has, since a checkpoint with no attempt is placed by step."""
    try:
        (run,) = backend.runs.find(target)
    except NotFoundError:
        return wanted
    if run.status != "finished":
        raise ConflictError(
            f"{target} has the status {run.status}, and a resume would take the average for its "
            f"latest checkpoint. Store it in another run, such as {target.short}-average."
        )
    return max([wanted, *(each.step + 1 for each in backend.checkpoints.find(target))])


def _opened(backend: Backend, checkpoint: Checkpoint) -> StoredCheckpoint:
    """Under a lease, bytes that cannot be read are damage, and the error says whose."""

    @contextmanager
    def blamed() -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            raise damaged(checkpoint, error) from error

    check_abandoned()
    with blamed():
        stored = open_stored(backend, checkpoint)
    return replace(stored, read=blamed()(stored.read))


def _store(
    backend: Backend, target: Target, draft: Draft, last: Label, parents: Sequence[Checkpoint]
) -> tuple[RunHandle, Checkpoint]:
    """The bytes go first, so that a failure while they are written leaves no empty run."""
    hold = new_id()
    with (
        backend.bytes.write_share(target.project, draft.contents) as written,
        holding(backend.holds, hold),
    ):
        check_abandoned()
        run = backend.runs.start_import(hold, target, last.config, time.time())
        label = replace(
            run.label(_next_step(backend, target, max(each.step for each in parents)), {}),
            config=last.config,
            signature=last.signature,
            parents=tuple(each.ref for each in parents),
        )
        return run, backend.bytes.commit(run, draft.manifest(written, label, None), [written])
