"""One bound over the cache's blocks and whole files, for all the processes that share it.

A block is a file in `blocks/`, and a whole file is alone in a folder of `samples/`. The time of
that block or folder says when it was last used. A tally saves reading both at each addition.
"""

import fcntl
import os
import re
import shutil
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from tensorkeep.errors import InvalidInputError
from tensorkeep.settings import cache_folder

BLOCKS, FILES, ARRIVING = "blocks", "samples", "arriving"

_TALLY = "size"
_COUNT = struct.Struct(">Qq")
"""The total, and the time of `samples/` then. The first release adds files without counting."""
_AFTER_EVICTION = 0.9
"""Evicting reads the whole cache, so it makes room for more than one block."""
_ABANDONED_SECONDS = 3600


class _Entry(NamedTuple):
    used: int
    size: int
    path: str


def limit() -> int:
    text = os.environ.get("TENSORKEEP_CACHE_GB") or "20"
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise InvalidInputError(
            f"$TENSORKEEP_CACHE_GB is {text!r}; set a number such as 50, or 0 for no cache."
        )
    return int(float(text) * 1e9)


def nameless_file() -> IO[bytes]:
    """Outside the bound, and gone after a kill. It is not in /tmp, which may be memory."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(buffering=0, dir=cache_folder())


def made(part: str) -> Path:
    (folder := cache_folder() / part).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def room_for(size: int, spared: Path, *, there: bool = False) -> Iterator[None]:
    """Evict until `size` more bytes fit. Nothing else is added or evicted during the block.

    `spared` is what those bytes are in; it stays. With `there`, the tally has them already.
    """
    bound = limit()
    with _locked(cache_folder() / BLOCKS / _TALLY) as tally:
        recorded = os.pread(tally, _COUNT.size, 0)
        total, changed = _COUNT.unpack(recorded) if len(recorded) == _COUNT.size else (0, None)
        total += 0 if there else size
        if changed != _files_changed() or total > bound:
            total = _evict(bound, size, str(spared))
        # If this process dies in the block, the next one counts again.
        os.pwrite(tally, _COUNT.pack(total, -1), 0)
        yield
        os.pwrite(tally, _COUNT.pack(total, _files_changed()), 0)


def _files_changed() -> int:
    with suppress(FileNotFoundError):
        return (cache_folder() / FILES).stat().st_mtime_ns
    return 0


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


def _evict(bound: int, size: int, spared: str) -> int:
    """If `size` more bytes do not fit, remove what was used longest ago. Returns the new total."""
    for entry in _entries(ARRIVING):
        if entry.used < (time.time() - _ABANDONED_SECONDS) * 1e9:
            _remove(entry.path)
    entries = [each for each in (*_entries(BLOCKS), *_entries(FILES)) if each.path != spared]
    total = size + sum(each.size for each in entries)
    if total > bound:
        for entry in sorted(entries):
            _remove(entry.path)
            if (total := total - entry.size) <= bound * _AFTER_EVICTION:
                break
    return total


def _entries(part: str) -> Iterator[_Entry]:
    with suppress(FileNotFoundError), os.scandir(cache_folder() / part) as found:
        for entry in found:
            if entry.name != _TALLY:
                with suppress(FileNotFoundError):
                    files = os.scandir(entry) if entry.is_dir(follow_symlinks=False) else [entry]
                    size = sum(each.stat(follow_symlinks=False).st_size for each in files)
                    yield _Entry(entry.stat().st_mtime_ns, size, entry.path)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        Path(path).unlink()
