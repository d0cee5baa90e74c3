"""Whole files in the cache, for callers that need a path."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tensorkeep.settings import cache_folder
from tensorkeep.store.cache import keeping_no_blocks
from tensorkeep.store.cache_bound import ARRIVING, BLOCKS, FILES, made, room_for
from tensorkeep.store.folder import explained


def cached_file(key: str, name: str, size: int, content: Iterable[memoryview]) -> Path:
    """The file `name`, alone in the folder `key`. `content` is drawn only if it is not there.

    It counts towards the bound, but is there on return even if it does not fit.
    """
    path = cache_folder() / FILES / key / name
    if _is_whole(path, size):
        with suppress(OSError):  # A read-only cache still serves.
            made(BLOCKS)
            with room_for(size, path.parent, there=True):
                # Not the file's time, which would tell its readers that it was written again.
                os.utime(path.parent)
        if path.exists():
            return path
    with explained("write", path):
        made(BLOCKS)
        made(FILES)
        descriptor, partial = tempfile.mkstemp(dir=made(ARRIVING))
        try:
            with os.fdopen(descriptor, "wb") as file, keeping_no_blocks():
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            with room_for(size, path.parent):
                path.parent.mkdir(exist_ok=True)
                Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
    return path


def _is_whole(path: Path, size: int) -> bool:
    with suppress(OSError):
        return path.stat().st_size == size
    return False
