"""The first half of a save: hash the contents, write those that are new, and pin the others."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple, Protocol

from blake3 import blake3

from tensorkeep.errors import CorruptError
from tensorkeep.store.draft import ChangedError, Content, Written
from tensorkeep.store.manifest import BlobRef
from tensorkeep.store.packs import RAW, Block, Pack, PackWriter, checksum
from tensorkeep.store.threads import share

_BATCH = 16 << 20
"""Bytes hashed between two looks at the catalog."""
MAX_BLOBS = 10_000
"""The most in one batch, and in one pack. A server takes no more in one request."""


class Outgoing(NamedTuple):
    """A blob that the registry lacks."""

    id: str
    content: Content
    blocks: Callable[[], Iterator[tuple[Block, memoryview]]]
    """Fails unless the bytes are those that the id names. It may be called again."""


class Outlet(Protocol):
    """Where an open job's blobs go: into the store, or to a server. Several threads call it."""

    id: str
    """The job's."""
    pack_size: int
    """A pack is closed once it passes this."""

    def stored(self, ids: Collection[str]) -> Collection[str]:
        """Those of the blobs that need not be written, unless they go before they are pinned."""

    def write_pack(self, blobs: Iterable[Outgoing]) -> Pack: ...

    def pin(self, ids: Collection[str]) -> Collection[str]:
        """Keep blobs that `stored` has found. Returns those that are still there."""


def fill(pack: PackWriter, blobs: Iterable[Outgoing]) -> Pack:
    for blob in blobs:
        pack.add(blob.id, blob.content.size, blob.blocks())
    return pack.finish()


def write_blobs(outlet: Outlet, contents: Sequence[Content]) -> Written:
    """Make each content durable, or pin the stored blob that equals it."""
    return _Writer(outlet, contents).write()


class _Writer:
    def __init__(self, outlet: Outlet, contents: Sequence[Content]) -> None:
        self._outlet = outlet
        self._contents = contents
        self._ids = [content.id or "" for content in contents]
        self._sums: list[list[int]] = [[] for _ in contents]
        self._first: dict[str, int] = {}
        self._reused: set[str] = set()
        self._packs: list[Pack] = []
        self._lock = threading.Lock()

    def write(self) -> Written:
        # The threads mostly wait for the disk. Use fewer if each needs memory to copy its blocks.
        threads = 8 if all(content.steady for content in self._contents) else 4
        everything = self._batches(range(len(self._contents)))
        share(lambda batches: self._write(map(self._new_in, batches)), everything, threads)
        if gone := self._reused and self._reused.difference(self._outlet.pin(self._reused)):
            share(self._write, self._batches([self._first[each] for each in gone]), threads)
        refs = [
            BlobRef(i, c.size, c.optimizer) for i, c in zip(self._ids, self._contents, strict=True)
        ]
        return Written(self._outlet.id, refs, self._packs)

    def _batches(self, indices: Sequence[int]) -> Iterator[list[int]]:
        for optimizer in (False, True):
            batch: list[int] = []
            size = 0
            for index in indices:
                if self._contents[index].optimizer == optimizer:
                    batch.append(index)
                    size += self._contents[index].size
                    if size >= _BATCH or len(batch) == MAX_BLOBS:
                        yield batch
                        batch, size = [], 0
            if batch:
                yield batch

    def _new_in(self, batch: list[int]) -> list[int]:
        """Hash a batch. Returns the contents that are neither stored nor a repeat of another."""
        for index in batch:
            if not self._ids[index]:
                digest = blake3()
                for block in self._contents[index].blocks():
                    digest.update(block)
                    self._sums[index].append(checksum(block))
                self._ids[index] = digest.hexdigest()
        with self._lock:
            mine = {self._ids[i]: i for i in batch if self._first.setdefault(self._ids[i], i) == i}
        stored = set(self._outlet.stored(mine))
        self._reused.update(stored)
        return [index for blob_id, index in mine.items() if blob_id not in stored]

    def _write(self, batches: Iterator[list[int]]) -> None:
        blobs = map(self._outgoing, chain.from_iterable(map(self._announced, batches)))
        # Optimizer state has packs of its own, so that slimming frees whole files.
        for _, alike in groupby(blobs, lambda blob: blob.content.optimizer):
            rest = iter(alike)
            for first in rest:
                self._packs.append(self._outlet.write_pack(self._one_pack(chain([first], rest))))

    def _announced(self, batch: list[int]) -> list[int]:
        if batch and (expect := self._contents[batch[0]].expect):
            expect([self._contents[index] for index in batch])
        return batch

    def _one_pack(self, blobs: Iterator[Outgoing]) -> Iterator[Outgoing]:
        size = 0
        for count, blob in enumerate(blobs, start=1):
            yield blob
            size += blob.content.size
            if size >= self._outlet.pack_size or count == MAX_BLOBS:
                return

    def _outgoing(self, index: int) -> Outgoing:
        content = self._contents[index]
        blocks = partial(named, content.id, content.blocks) if content.id else None
        return Outgoing(self._ids[index], content, blocks or partial(self._as_hashed, index))

    def _as_hashed(self, index: int) -> Iterator[tuple[Block, memoryview]]:
        content = self._contents[index]
        for block, expected in zip(content.blocks(), self._sums[index], strict=True):
            if not content.steady and checksum(block) != expected:
                raise ChangedError
            yield Block(RAW, len(block), expected), block


class MisnamedError(CorruptError):
    """A blob's bytes are not those that its id names."""


def named(
    blob_id: str, blocks: Callable[[], Iterable[memoryview]]
) -> Iterator[tuple[Block, memoryview]]:
    """The blocks with their checksums; then MisnamedError, unless they hash to that id."""
    digest = blake3()
    for block in blocks():
        digest.update(block)
        yield Block(RAW, len(block), checksum(block)), block
    if digest.hexdigest() != blob_id:
        raise MisnamedError(f"the bytes of the blob {blob_id[:12]} do not have that hash")
