"""Blocks of remote blobs, kept on this machine for all of its user's processes.

Each block is a file that ends in its checksum, so nothing needs an fsync: a file that is torn or
damaged is a miss. The least recently used go first.
"""

import fcntl
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from tensorkeep.errors import InvalidInputError
from tensorkeep.settings import cache_folder, cpus
from tensorkeep.store.packs import BLOCK, Wanted, checksum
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


def _seal(data: memoryview) -> bytes:
    return checksum(data).to_bytes(8, "little")


class Cache:
    def __init__(self, origin: str) -> None:
        """No `origin` sees another's blocks, so one registry cannot plant bytes in another's."""
        self._origin = origin
        self._warned = False

    def read(self, wanted: Sequence[Wanted], fetch: Callable[[list[Wanted]], None]) -> None:
        """Fill in what is here, have `fetch` fill in the rest block by block, and keep that."""
        folder, limit = cache_folder() / "blocks", _limit()
        blocks = [
            Wanted(blob, start + offset, into[offset : offset + BLOCK])
            for blob, start, into in wanted
            for offset in range(0, len(into), BLOCK)
        ]
        if not limit:
            return fetch(blocks)
        hits: set[int] = set()

        def load(drawn: Iterator[int]) -> None:
            for index in drawn:
                if _load(folder / self._name(blocks[index]), blocks[index].into):
                    hits.add(index)

        def keep(drawn: Iterator[Wanted]) -> None:
            for block in drawn:
                _keep(folder / self._name(block), block.into, limit)

        threads = min(cpus(), 8)
        share(load, range(len(blocks)), threads)
        if missing := [block for index, block in enumerate(blocks) if index not in hits]:
            fetch(missing)
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                share(keep, missing, threads)
            except OSError as error:
                if not self._warned:
                    log.warning(
                        "Cannot write the cache %s: %s. Reads go on without it; "
                        "$TENSORKEEP_CACHE moves it.",
                        *(folder, error.strerror),
                    )
                self._warned = True
        return None

    def _name(self, block: Wanted) -> str:
        return blake3(ascii((self._origin, block.blob, block.start)).encode()).hexdigest(20)


def _load(path: Path, into: memoryview) -> bool:
    seal = bytearray(8)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        if os.preadv(file.fileno(), [into, seal], 0) == len(into) + 8 and seal == _seal(into):
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(file.fileno())
            return True
    return False


def _keep(path: Path, data: memoryview, limit: int) -> None:
    size = len(data) + 8
    if size > limit:
        return
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines((data, _seal(data)))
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
