"""Reading one whole checkpoint from any backend, while others prune."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import leased_if_possible
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import is_model_uri
from tensorkeep.signals import Until, postponed
from tensorkeep.store import cache_bound
from tensorkeep.store.spool import Spool
from tensorkeep.tasks import detached

if TYPE_CHECKING:
    from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

T = TypeVar("T")


class _DamagedError(CorruptError):
    """Its message names the checkpoint, so a `reading` further out passes it on as it is."""


def with_key(backend: Backend, ref: str, key: str | None) -> tuple[str, str | None]:
    """The reference and the key to read weights by. A model version brings its own key."""
    return backend.checkpoints.version(ref) if key is None and is_model_uri(ref) else (ref, key)


def open_stored(backend: Backend, checkpoint: Checkpoint) -> "StoredCheckpoint":
    from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

    contents = backend.bytes
    manifest, read = contents.manifest(checkpoint), partial(contents.read, checkpoint)
    size = sum(blob.size for blob in manifest.blobs)
    if not (remote := contents.reads_are_downloads()) or size <= cache_bound.limit() // 2:
        return StoredCheckpoint(checkpoint, manifest, read, None, remote)
    spool = Spool(read)
    return StoredCheckpoint(checkpoint, manifest, spool.read, spool.read_and_hold, remote)


def _has_changed(backend: Backend, checkpoint: Checkpoint) -> bool:
    try:
        return backend.checkpoints.get(checkpoint.ref).slimmed != checkpoint.slimmed
    except NotFoundError:
        return True


@detached
def _unleased(backend: Backend, ref: str) -> "StoredCheckpoint | None":
    """The checkpoint, opened with no lease. None if the store needs one, or if the manifest
    cannot be read: only under a lease can damage be told from a removal.
    """
    with suppress(CorruptError):
        if backend.bytes.reads_survive_removal():
            return open_stored(backend, backend.checkpoints.get(ref))
    return None


@postponed()
def reading(
    backend: Backend,
    ref: str,
    work: Callable[["StoredCheckpoint"], T],
    until: Until = Until.SECOND_CTRL_C,
) -> T:
    """Do `work` on the checkpoint, from the start again if it is freed from under the read.

    `work` runs on this thread, with signal handlers put off `until`; the default is for work that
    fills the caller's tensors. A local read first goes without a lease, whose two commits would
    take as long as the read: its open packs outlive their deletion.
    """
    stored = _unleased(backend, ref)
    while True:
        with ExitStack() as stack:
            checkpoint = stored.checkpoint if stored else leased_if_possible(backend, ref, stack)
            try:
                stored = stored or open_stored(backend, checkpoint)
                with postponed(until):
                    return work(stored)
            except CorruptError as error:
                if isinstance(error, _DamagedError):
                    raise
                if not _has_changed(backend, checkpoint):
                    raise damaged(checkpoint, error) from error
        stored = None


def damaged(checkpoint: Checkpoint, cause: CorruptError) -> CorruptError:
    return _DamagedError(
        f"{checkpoint} is damaged: {cause}. Use another checkpoint, or restore the store from a "
        "backup; `tensorkeep verify` names all that is affected."
    )
