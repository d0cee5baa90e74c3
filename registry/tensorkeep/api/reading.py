"""Leases, and reads of one whole checkpoint while others prune."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tensorkeep.api.source import Source
from tensorkeep.errors import (
    ConflictError,
    CorruptError,
    NotFoundError,
    TensorkeepError,
    UnavailableError,
)
from tensorkeep.records import Checkpoint
from tensorkeep.settings import actor, lifetime
from tensorkeep.store.layout import new_id
from tensorkeep.vault.holding import repeating

if TYPE_CHECKING:
    from tensorkeep.weights.stored import Stored

T = TypeVar("T")
log = logging.getLogger("tensorkeep")


class _DamagedError(CorruptError):
    """Names its checkpoint already."""


@contextmanager
def holding(
    source: Source, hold: str, lapsed: Callable[[], object] | None = None
) -> Iterator[None]:
    """Renew a hold that was just taken, and release it afterwards."""
    process = os.getpid()
    try:
        with repeating(lambda: source.renew(hold) or (lapsed and lapsed()), lifetime() / 4):
            yield
    finally:
        try:
            if os.getpid() == process:
                source.release(hold)
        except TensorkeepError as error:
            log.debug("A hold was not released and will expire: %s", error)


@contextmanager
def leased(source: Source, ref: str) -> Iterator[Checkpoint]:
    hold, holder = new_id(), f"{actor()} (pid {os.getpid()})"
    checkpoint = source.lease(hold, ref, holder)
    with holding(source, hold, lambda: source.lease(hold, checkpoint.ref, holder)):
        yield checkpoint


def open_stored(source: Source, checkpoint: Checkpoint) -> "Stored":
    from tensorkeep.weights.stored import Stored

    return Stored(checkpoint, source.manifest(checkpoint), partial(source.read, checkpoint))


def _has_changed(source: Source, checkpoint: Checkpoint) -> bool:
    try:
        return source.get(checkpoint.ref).slimmed != checkpoint.slimmed
    except NotFoundError:
        return True


def reading(source: Source, ref: str, work: Callable[["Stored"], T]) -> T:
    """Do `work` on the checkpoint, from the start again if it is freed from under the read.

    A local read first goes without a lease, whose two commits would take as long as the read:
    its open packs outlive their deletion.
    """
    lease = not source.local
    while True:
        with ExitStack() as stack:
            try:
                checkpoint = stack.enter_context(leased(source, ref)) if lease else source.get(ref)
            except (UnavailableError, ConflictError):
                if not lease:
                    raise
                checkpoint = source.get(ref)  # Where nothing can be written, reads go unleased.
            try:
                return work(open_stored(source, checkpoint))
            except CorruptError as error:
                if isinstance(error, _DamagedError):
                    raise
                if not _has_changed(source, checkpoint):
                    raise damaged(checkpoint, error) from error
        lease = True


def damaged(checkpoint: Checkpoint, cause: CorruptError) -> CorruptError:
    return _DamagedError(
        f"{checkpoint} is damaged: {cause}. Use another checkpoint, or restore the store from a "
        "backup; `tensorkeep verify` names all that is affected."
    )
