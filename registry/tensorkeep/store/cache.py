"""Blocks of remote blobs, kept on this machine for all of its user's processes.

Each block is a file that ends in its checksum, so nothing needs an fsync: a file that is torn or
damaged is a miss. The least recently used go first. A note is a small file of the same kind.
"""

import fcntl
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from tensorkeep.errors import InvalidInputError
from tensorkeep.settings import cache_folder, cpus
from tensorkeep.store.packs import BLOCK, SEAL, Wanted, seal
from tensorkeep.store.threads import share

log = logging.getLogger("tensorkeep")

_TALLY = "size"
_AFTER_EVICTION = 0.9
"""Evicting reads the whole folder, so it makes room for more than one block."""


def _limit() -> int:
    text = os.environ.get("TENSORKEEP_CACHE_GB") or "20"
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise InvalidInputError(
            f"$TENSORKEEP_CACHE_GB is {text!r}; set a number such as 50, or 0 for no cache."
        )
    return int(float(text) * 1e9)


class Cache:
    def __init__(self, origin: str) -> None:
        """Blocks are kept apart by `origin`, so one registry cannot plant bytes in another's."""
        self._origin = origin
        self._warned = False

    def read(self, wanted: Sequence[Wanted], fetch: Callable[[list[Wanted]], None]) -> None:
        """Fill in what is here, have `fetch` fill in the rest block by block, and keep that."""
        if missing := self.fill(wanted):
            fetch(missing)
            share(self.keep, missing, _threads())

    def fill(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Fill in what is here, and return the other blocks."""
        blocks = [
            Wanted(blob, start + offset, into[offset : offset + BLOCK])
            for blob, start, into in wanted
            for offset in range(0, len(into), BLOCK)
        ]
        if not _limit():
            return blocks
        folder, hits = _folder(), set()

        def load(drawn: Iterator[int]) -> None:
            for index in drawn:
                blob, start, into = blocks[index]
                if _load(path := folder / self._name(blob, start), into):
                    hits.add(index)
                    with suppress(OSError):  # A read-only cache still serves.
                        os.utime(path)

        share(load, range(len(blocks)), _threads())
        return [block for index, block in enumerate(blocks) if index not in hits]

    def has(self, blob: str, start: int) -> bool:
        return os.access(_folder() / self._name(blob, start), os.R_OK)

    def peek(self, block: Wanted) -> bool:
        """Fill in one block, if it is here, without putting off its eviction."""
        return _load(_folder() / self._name(block.blob, block.start), block.into)

    def keep(self, blocks: Iterable[Wanted]) -> None:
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
        if _limit():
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
    return cache_folder() / "blocks"


def _threads() -> int:
    return min(cpus(), 8)


def _load(path: Path, into: memoryview) -> bool:
    tail = bytearray(SEAL)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return os.preadv(file.fileno(), [into, tail], 0) == len(into) + SEAL and tail == seal(into)
    return False


def _write(files: Iterable[tuple[str, memoryview]]) -> None:
    if limit := _limit():
        (folder := _folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, data in files:
            _keep(folder / name, data, limit)


def _keep(path: Path, data: memoryview, limit: int) -> None:
    """Add a block to the cache, and evict others if the total passes `limit`."""
    size = len(data) + SEAL
    if size > limit:
        return
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines((data, seal(data)))
        with _locked(path.parent / _TALLY) as tally:
            recorded = os.pread(tally, 8, 0)
            total = int.from_bytes(recorded) + size
            if not recorded or total > limit:
                total = _evict(path.parent, int(limit * _AFTER_EVICTION) - size, partial) + size
            # Counted first: a process that dies here leaves the tally too high, never too low.
            os.pwrite(tally, total.to_bytes(8), 0)
            with suppress(FileNotFoundError):  # Another process evicted it already.
                partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        # Closing alone would leave it locked if the process has forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _evict(folder: Path, room: int, spared: Path) -> int:
    """Remove the files that were used longest ago until the rest fit. Returns the bytes left."""
    files = []
    for entry in os.scandir(folder):
        if entry.name not in (_TALLY, spared.name):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
    total = sum(size for _, size, _ in files)
    for _, size, name in sorted(files):
        if total <= room:
            break
        (folder / name).unlink(missing_ok=True)
        total -= size
    return total
