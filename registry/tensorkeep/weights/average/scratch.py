"""A file that holds a result until it is stored.

A save passes over its bytes twice, to hash and to write them, and again if an upload fails. With
the file, the inputs are still read only once.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tensorkeep.errors import UnavailableError
from tensorkeep.settings import cache_folder
from tensorkeep.store.cache_bound import nameless_file
from tensorkeep.store.packs import BLOCK


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot keep the average in {cache_folder()} until it is stored: "
            f"{error.strerror or error}. Set $TENSORKEEP_CACHE to a folder with room for one copy "
            "of the weights."
        ) from error


class Scratch(AbstractContextManager["Scratch"]):
    def __init__(self) -> None:
        with _explained():
            self._file = nameless_file()

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, offset: int, data: memoryview) -> None:
        with _explained():
            while data:
                count = os.pwrite(self._file.fileno(), data, offset)
                offset, data = offset + count, data[count:]

    def blocks(self, start: int, size: int) -> Iterator[memoryview]:
        """Several threads may call this at once."""
        for offset in range(0, size, BLOCK):
            with _explained():
                block = os.pread(self._file.fileno(), min(BLOCK, size - offset), start + offset)
            yield memoryview(block)
