"""Blocks that are about to be read a second time, and are too many for the cache."""

import os
import shutil
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from tensorkeep.settings import cache_folder
from tensorkeep.store.cache_bound import nameless_file
from tensorkeep.store.packs import BLOCK, Wanted, checksum, single_blocks


class Spool:
    """Holds them in a nameless file while it lives. What does not fit is fetched again."""

    def __init__(self, fetch: Callable[[Sequence[Wanted]], None]) -> None:
        self._fetch = fetch
        self._held: dict[tuple[str, int], tuple[int, int]] = {}
        """By blob and start, the offset in the file and the checksum."""
        self._end = 0
        self._adding = threading.Lock()

    def read(self, wanted: Sequence[Wanted]) -> None:
        if missing := self._fill(wanted) if self._held else wanted:
            self._fetch(missing)

    def read_and_hold(self, wanted: Sequence[Wanted]) -> None:
        if not (missing := self._fill(wanted)):
            return
        self._fetch(missing)
        with self._adding, suppress(OSError):
            file = self._file
            # It takes at most half of what was free.
            if shutil.disk_usage(cache_folder()).free > self._end + 2 * BLOCK * len(missing):
                for blob, start, data in missing:
                    os.pwrite(file, data, self._end)
                    self._held[blob, start] = self._end, checksum(data)
                    self._end += len(data)

    @cached_property
    def _file(self) -> int:
        file = nameless_file()
        weakref.finalize(self, file.close)
        return file.fileno()

    def _fill(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Fill in what is held, and return the other blocks."""
        return [block for block in single_blocks(wanted) if not self._load(block)]

    def _load(self, block: Wanted) -> bool:
        with suppress(KeyError, OSError):
            offset, expected = self._held[block.blob, block.start]
            os.preadv(self._file, [block.into], offset)
            return checksum(block.into) == expected
        return False
