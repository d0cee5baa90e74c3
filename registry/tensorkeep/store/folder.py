"""A store in a folder."""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tensorkeep.errors import CorruptError, UnavailableError
from tensorkeep.store.base import PAGE, MissingFileError

T = TypeVar("T")

_BUFFER = 1 << 20
_UNSUPPORTED = {
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.ENOTTY,
    errno.EBADF,
}
"""How a mount says that it has no such sync. Any other error means that data may be lost."""


@contextmanager
def explained(verb: str, path: Path) -> Iterator[None]:
    """Turn an OSError into tensorkeep's error for a failure to `verb` that path."""
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError):
            raise MissingFileError(f"{path} is missing") from error
        raise UnavailableError(
            f"Cannot {verb} {path}: {error.strerror or error}. "
            "Check the disk's free space and the folder's permissions, then try again."
        ) from error


@contextmanager
def _where_supported() -> Iterator[None]:
    """Ignore the error of a file system that lacks this kind of sync."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _unless_stale(call: Callable[[], T], again: Callable[[], T] | None = None) -> T:
    """Make the call, and if NFS reports a stale handle, make it (or `again`) once more.

    A handle goes stale when another host deletes or replaces its file, but also when the server
    restarts. Only a second try by name tells which.
    """
    try:
        return call()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    return (again or call)()


def fsync(descriptor: int) -> None:
    # On macOS a plain fsync stops at the drive's cache. Network volumes refuse the full one.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with _where_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def fsync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # SMB and some FUSE mounts cannot sync a folder, and offer nothing in its place.
        with _where_supported():
            fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Like mkdir -p, but each new folder survives a power cut."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        fsync_directory(path.parent)


def _is_aligned(data: memoryview) -> bool:
    return not data.readonly and ctypes.addressof(ctypes.c_char.from_buffer(data)) % PAGE == 0


class _FileUpload:
    """Writes a file, bypassing the page cache for whole pages where the file system allows it.

    That takes a fraction of the CPU, which training wants, and evicts none of its cached data. Long
    stretches of aligned memory are written without a copy; the rest is gathered in a buffer.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        self._direct: bool | None = None
        self._used = 0
        with explained("write", path):
            make_directory(path.parent)
            self._buffer = memoryview(mmap.mmap(-1, _BUFFER))
            self._file = self._partial.open("xb", buffering=0)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with explained("write", self._path):
            if len(rest) >= _BUFFER and self._used % PAGE == 0 and _is_aligned(rest):
                count = len(rest) // PAGE * PAGE
                self._write_pages(rest[:count])
                rest = rest[count:]
            while rest:
                count = min(len(rest), _BUFFER - self._used)
                self._buffer[self._used : self._used + count] = rest[:count]
                self._used, rest = self._used + count, rest[count:]
                if self._used == _BUFFER:
                    self._write_pages(rest[:0])

    def _write_pages(self, more: memoryview) -> None:
        if self._direct is None:
            self._set_direct(True)
        start = self._file.tell()
        self._drain(more)
        if not self._direct and hasattr(os, "posix_fadvise"):
            # This starts writeback now, so the disk works while the next block is hashed.
            length = self._file.tell() - start
            os.posix_fadvise(self._file.fileno(), start, length, os.POSIX_FADV_DONTNEED)

    def _set_direct(self, on: bool) -> None:
        self._direct = False
        if hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if on else 0)
                self._direct = on

    def _drain(self, more: memoryview) -> None:
        """Write what the buffer holds, and then `more`."""
        held, self._used = self._buffer[: self._used], 0
        while held or more:
            try:
                count = os.writev(self._file.fileno(), [part for part in (held, more) if part])
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._set_direct(False)
            else:
                held, more = held[count:], more[max(count - len(held), 0) :]

    def finish(self) -> None:
        with explained("write", self._path):
            if self._direct:
                self._set_direct(False)
            self._drain(memoryview(b""))
            fsync(self._file.fileno())
            self._close()
            self._partial.replace(self._path)
            # The folder too: without this, a power cut can forget the rename.
            fsync_directory(self._path.parent)

    def _close(self) -> None:
        self._buffer = memoryview(b"")
        self._file.close()

    def abort(self) -> None:
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            self._partial.unlink()


class _FileDownload:
    def __init__(self, path: Path) -> None:
        self._path = path
        with explained("read", path):
            self._descriptor = _unless_stale(lambda: os.open(path, os.O_RDONLY))

    def read_into(self, offset: int, into: memoryview) -> None:
        def by_name() -> None:
            # A descriptor of its own, since other threads may be reading the shared one.
            with self._path.open("rb", buffering=0) as file:
                self._fill(file.fileno(), offset, into)

        with explained("read", self._path):
            _unless_stale(lambda: self._fill(self._descriptor, offset, into), by_name)

    def _fill(self, descriptor: int, offset: int, into: memoryview) -> None:
        while into:
            count = os.preadv(descriptor, [into], offset)
            if not count:
                raise CorruptError(f"{self._path} is cut short")
            offset, into = offset + count, into[count:]

    def close(self) -> None:
        os.close(self._descriptor)


class FolderStore:
    remote, keeps_open_files = False, True

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def create(self, name: str) -> _FileUpload:
        return _FileUpload(self.root / name)

    def put(self, name: str, data: bytes) -> None:
        path = self.root / name
        if not data:
            # An empty file cannot be half written, and needs no free block on a full disk.
            with explained("write", path):
                make_directory(path.parent)
                path.touch()
                fsync_directory(path.parent)
            return
        upload = _FileUpload(path)
        try:
            upload.write(data)
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def open(self, name: str) -> _FileDownload:
        return _FileDownload(self.root / name)

    def get(self, name: str) -> bytes:
        with explained("read", self.root / name):
            return _unless_stale((self.root / name).read_bytes)

    def size(self, name: str) -> int | None:
        with explained("read", self.root / name), suppress(FileNotFoundError):
            return _unless_stale((self.root / name).stat).st_size
        return None

    def list(self, prefix: str) -> Iterator[tuple[str, int]]:
        entries = []
        with explained("read", self.root / prefix), suppress(FileNotFoundError):
            entries = _unless_stale(lambda: [*os.scandir(self.root / prefix)])
        for entry in entries:
            if entry.is_dir():
                yield from self.list(f"{prefix}{entry.name}/")
            else:
                # A file that was deleted a moment ago is still named, with no size.
                yield prefix + entry.name, self.size(prefix + entry.name) or 0

    def delete(self, name: str) -> None:
        with explained("delete", self.root / name):
            _unless_stale(lambda: (self.root / name).unlink(missing_ok=True))
