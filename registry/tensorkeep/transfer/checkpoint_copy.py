"""Moving one checkpoint or attachment from one registry to another, in bounded memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.leases import leased_if_possible
from tensorkeep.backend.reads import damaged
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.portable import PortableCheckpoint
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.settings import this_actor
from tensorkeep.store.draft import Content, again_if_expired
from tensorkeep.store.manifest import BlobRef, Manifest
from tensorkeep.store.packs import BLOCK, Wanted
from tensorkeep.weights.slots import slots

_WINDOW = 4 * BLOCK
"""The most that one thread asks the source for at once. Each read may cost a round trip."""


class GoneError(NotFoundError):
    """The source has removed the checkpoint since it was listed."""


class _NotWantedError(Exception):
    """Leaves the block of a share that was not committed, which takes its files back."""


class _Group:
    """Small blobs that are read together, when the first of them is wanted."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.read: dict[str, memoryview] = {}


class _Reader:
    """The blobs of a checkpoint as contents, which are read only if the target lacks them."""

    def __init__(
        self, read: Callable[[Sequence[Wanted]], None], moved: Callable[[int], None]
    ) -> None:
        self._read, self._moved = read, moved
        self._groups: dict[str, _Group] = {}

    def content(self, blob: BlobRef, base: Content | None = None, width: int = 1) -> Content:
        whole = Content(blob.size, partial(self._blocks, blob), blob.optimizer, id=blob.id)
        return whole._replace(expect=self._expect, base=base, width=width)

    def _expect(self, batch: Sequence[Content]) -> None:
        group = _Group({c.id: c.size for c in batch if c.id and 0 < c.size <= BLOCK})
        self._groups.update(dict.fromkeys(group.sizes, group))

    def _blocks(self, blob: BlobRef) -> Iterator[memoryview]:
        for window in self._windows(blob):
            for start in range(0, len(window), BLOCK):
                yield window[start : start + BLOCK]
            self._moved(len(window))

    def _windows(self, blob: BlobRef) -> Iterator[memoryview]:
        # A batch is one thread's. A blob that is sent a second time is read alone.
        if group := self._groups.pop(blob.id, None):
            if not group.read:
                places = {i: memoryview(bytearray(size)) for i, size in group.sizes.items()}
                self._read([Wanted(each, 0, into) for each, into in places.items()])
                group.read = places
            yield group.read.pop(blob.id)
            return
        buffer = memoryview(bytearray(min(blob.size, _WINDOW)))
        for start in range(0, blob.size, _WINDOW):
            window = buffer[: blob.size - start]
            self._read([Wanted(blob.id, start, window)])
            yield window


def copy_checkpoint(
    source: Backend,
    to: Backend,
    names: tuple[Target, Target],
    copy: PortableCheckpoint,
    base: str | None,
    moved: Callable[[int], None],
) -> Checkpoint | None:
    """Copy it, under a lease. `moved` is told of each count of bytes that has crossed.

    `names` are the run's in the source and in the target. `base` is the id of a checkpoint that
    both sides have, from which it may differ only a little.
    Returns the source's checkpoint; None if the target turned out to have it, or to have freed it.
    """
    ref, lock = f"{names[0]}@id:{copy.id}", threading.Lock()

    def tell(count: int) -> None:
        with lock:
            moved(count)

    while True:
        with ExitStack() as lease:
            checkpoint = _live(partial(leased_if_possible, source, ref, lease, _holder(to)))
            try:
                send = partial(_send, source, checkpoint, copy, base, to, names[1], tell)
                return checkpoint if again_if_expired(send) else None
            except CorruptError as error:
                # Where no lease could be taken, it may have been slimmed or freed meanwhile.
                if _live(partial(source.checkpoints.get, ref)).slimmed == checkpoint.slimmed:
                    raise damaged(checkpoint, error) from error


def _holder(to: Backend) -> str:
    return f"a copy to {to.label:.200} by {this_actor().name}"


def _live(find: Callable[[], Checkpoint]) -> Checkpoint:
    with suppress(NotFoundError):
        if not (checkpoint := find()).trashed:
            return checkpoint
    raise GoneError


def _bases(source: Backend, manifest: Manifest, ref: str) -> dict[str, tuple[Content, int]]:
    """By a blob's id: the blob that holds the same tensors in `ref`, and an element's width."""
    try:
        base = source.checkpoints.get(ref)
        earlier = source.bytes.manifest(base)
    except (CorruptError, NotFoundError):
        return {}
    reader, places = _Reader(partial(source.bytes.read, base), lambda _: None), slots(earlier)
    held = {blob.id: reader.content(blob) for blob in earlier.held(base.slimmed)}
    return {
        ours.blob: (held[theirs.blob], ours.width)
        for place, ours in slots(manifest).items()
        if (theirs := places.get(place)) and theirs.blob in held
    }


def _send(
    source: Backend,
    checkpoint: Checkpoint,
    copy: PortableCheckpoint,
    base: str | None,
    to: Backend,
    run: Target,
    moved: Callable[[int], None],
) -> bool:
    manifest = source.bytes.manifest(checkpoint)
    reader = _Reader(partial(source.bytes.read, checkpoint), moved)
    bases = _bases(source, manifest, replace(checkpoint, id=base).ref) if base else {}
    contents = [
        reader.content(blob, *bases.get(blob.id, (None, 1)))
        for blob in manifest.held(checkpoint.slimmed)
    ]
    copy = replace(copy, slimmed=checkpoint.slimmed)
    with suppress(_NotWantedError), to.bytes.write_share(run.project, contents) as written:
        if not to.copies.receive_checkpoint(run, copy, manifest, [written]):
            raise _NotWantedError
        return True
    return False
