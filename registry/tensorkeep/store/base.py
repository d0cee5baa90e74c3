"""What a place that holds immutable files must offer."""

from collections.abc import Iterator
from typing import Protocol

from tensorkeep.errors import CorruptError

PAGE = 4096
"""Memory and offsets that are multiples of this can be written without a copy."""


class MissingFileError(CorruptError):
    """A file that should be in the store is not."""


class Upload(Protocol):
    """A file being written. Nothing of it is visible under its name before `finish`."""

    def write(self, data: bytes | memoryview) -> None:
        """Append. The caller may change `data` once this returns."""

    def finish(self) -> None:
        """Make it visible and durable."""

    def abort(self) -> None: ...


class Download(Protocol):
    """An open file. Several threads may read it at once."""

    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill `into`, or raise CorruptError if the file ends first or is gone."""

    def close(self) -> None: ...


class Store(Protocol):
    """Names are relative, with `/`. A failure of the medium is an UnavailableError."""

    url: str
    remote: bool
    """Whether each read is a request, which makes a cache and many threads worth having."""
    keeps_open_files: bool
    """Whether a file that this host has open can still be read after it is deleted."""

    def create(self, name: str) -> Upload: ...

    def put(self, name: str, data: bytes) -> None:
        """Write a small file, atomically and durably."""

    def open(self, name: str) -> Download:
        """This or the first read raises MissingFileError if there is no such file."""

    def get(self, name: str) -> bytes:
        """A whole file, or MissingFileError."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def list(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The name and size of each file at any depth under a folder, such as `packs/`."""

    def delete(self, name: str) -> None:
        """A file that is already gone is no error."""
