"""Blocks of remote blobs, kept on this machine for all of its user's processes.

Each block is a file that ends in its checksum, so nothing needs an fsync: a file that is torn or
damaged is a miss. `cache_bound.py` evicts them. A note is a small file of the same kind.
"""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from blake3 import blake3

from tensorkeep.settings import cache_folder, cpus
from tensorkeep.store.cache_bound import BLOCKS, limit, made, room_for
from tensorkeep.store.packs import SEAL, Wanted, seal, single_blocks
from tensorkeep.store.threads import share

log = logging.getLogger("tensorkeep")

_keeping = ContextVar("keeping", default=True)


@contextmanager
def keeping_no_blocks() -> Iterator[None]:
    """For reads whose bytes the cache is about to hold as a whole file."""
    before = _keeping.set(False)
    try:
        yield
    finally:
        _keeping.reset(before)


class Cache:
    def __init__(self, origin: str) -> None:
        """Blocks are kept apart by `origin`, so one registry cannot plant bytes in another's."""
        self._origin = origin
        self._warned = False

    def fill(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Fill in what is here, and return the other blocks."""
        blocks = single_blocks(wanted)
        if not limit():
            return blocks
        folder, hits = _folder(), set()

        def load(drawn: Iterator[int]) -> None:
            for index in drawn:
                blob, start, into = blocks[index]
                if _load(path := folder / self._name(blob, start), into):
                    hits.add(index)
                    with suppress(OSError):  # A read-only cache still serves.
                        os.utime(path)

        share(load, range(len(blocks)), min(cpus(), 8))
        return [block for index, block in enumerate(blocks) if index not in hits]

    def has(self, blob: str, start: int) -> bool:
        return os.access(_folder() / self._name(blob, start), os.R_OK)

    def peek(self, block: Wanted) -> bool:
        """Fill in one block, if it is here, without putting off its eviction."""
        return _load(_folder() / self._name(block.blob, block.start), block.into)

    def keep(self, blocks: Iterable[Wanted]) -> None:
        if not _keeping.get():
            return
        try:
            _write((self._name(blob, start), data) for blob, start, data in blocks)
        except OSError as error:
            warned, self._warned = self._warned, True
            if not warned:
                log.warning(
                    "Cannot write the cache %s: %s. Reads go on without it; "
                    "$TENSORKEEP_CACHE moves it.",
                    *(_folder(), error.strerror),
                )

    def note(self, topic: str) -> bytes:
        """What `keep_note` was given last. Empty if that is gone or damaged."""
        if limit():
            with suppress(OSError):
                data = (_folder() / self._name(topic)).read_bytes()
                if data[-SEAL:] == seal(memoryview(data)[:-SEAL]):
                    return data[:-SEAL]
        return b""

    def keep_note(self, topic: str, note: bytes) -> None:
        with suppress(OSError):
            _write([(self._name(topic), memoryview(note))])

    def _name(self, *key: str | int) -> str:
        return blake3(ascii((self._origin, *key)).encode()).hexdigest(20)


def _folder() -> Path:
    return cache_folder() / BLOCKS


def _load(path: Path, into: memoryview) -> bool:
    tail = bytearray(SEAL)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return os.preadv(file.fileno(), [into, tail], 0) == len(into) + SEAL and tail == seal(into)
    return False


def _write(files: Iterable[tuple[str, memoryview]]) -> None:
    if bound := limit():
        folder = made(BLOCKS)
        for name, data in files:
            if len(data) + SEAL <= bound:
                _keep(folder / name, data)


def _keep(path: Path, data: memoryview) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines((data, seal(data)))
        # Another process may have evicted it already.
        with room_for(len(data) + SEAL, partial), suppress(FileNotFoundError):
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
