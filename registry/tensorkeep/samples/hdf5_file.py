"""Opens an HDF5 file for reading, or names the reason why it cannot be opened."""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import h5py
from h5py import h5f

from tensorkeep.errors import (
    CorruptError,
    InvalidInputError,
    NotFoundError,
    TensorkeepError,
    UnavailableError,
)

# It registers Blosc, bitshuffle, LZ4, Zstandard and others. Without it, `check_filters` speaks up.
with suppress(ModuleNotFoundError):
    import hdf5plugin  # noqa: F401

# Within a process, HDF5 shares one open file among all handles that use the same driver, and
# demands that their flags match. Its log driver with logging off acts like the default driver, but
# counts as another. So a file opened with it is private: the user's own h5py.File is not affected.
h5py.register_driver("tensorkeep", lambda access: access.set_fapl_log(b"", 0, 0))

# No lock: a reader's lock would stop a training job from opening its own file.
_PRIVATE_MODES: tuple[dict[str, Any], ...] = (
    {"driver": "tensorkeep", "locking": False},
    {"driver": "tensorkeep", "locking": False, "swmr": True},
)
_SHARED_MODES: tuple[dict[str, Any], ...] = (
    {"locking": False},
    {"locking": False, "swmr": True},
    {},
    {"swmr": True},
)


class FileVersion(NamedTuple):
    """Which file a path leads to, and the facts about it that change when it is written."""

    inode: tuple[int, int]
    modified: int
    size: int

    def was_overwritten(self, now: "FileVersion | None") -> bool:
        """Whether it changed in place. A deleted or replaced file stays whole while it is open."""
        return now is not None and now.inode == self.inode and now != self


_opened: WeakValueDictionary[tuple[int, FileVersion], h5py.File] = WeakValueDictionary()
_numbers = itertools.count()


def version_of(path: Path) -> FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion((status.st_dev, status.st_ino), status.st_mtime_ns, status.st_size)


def open_file(path: Path) -> h5py.File:
    if not path.exists():
        raise NotFoundError(f"No file at {path}. Check the path.")
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a file. Name one HDF5 file.")
    if not os.access(path, os.R_OK):
        raise UnavailableError(f"{path} may not be read by this user. Check its permissions.")
    failures = []
    version = version_of(path)
    private = version and not _is_written_here(version) and not _has_stale_handle(version)
    for mode in _PRIVATE_MODES + _SHARED_MODES if private else _SHARED_MODES:
        try:
            file = h5py.File(path, "r", **mode)
        except OSError as error:
            failures.append(str(error))
        else:
            if version and mode in _PRIVATE_MODES:
                _opened[next(_numbers), version] = file
            return file
    raise _explain(path, failures)


def _is_written_here(version: FileVersion) -> bool:
    """Whether this process has it open to write. Only a shared handle sees unflushed data."""
    for file in h5f.get_obj_ids(types=h5f.OBJ_FILE):
        # Another thread may have closed it, or its driver may have no descriptor.
        with suppress(ValueError, RuntimeError, OSError):
            if file.get_intent() & h5f.ACC_RDWR:
                status = os.fstat(file.get_vfd_handle())
                if (status.st_dev, status.st_ino) == version.inode:
                    return True
    return False


def _has_stale_handle(version: FileVersion) -> bool:
    """Whether a private handle predates a change. A new private one would share its old view."""
    for reference in _opened.valuerefs():
        _, then = reference.key
        if then.was_overwritten(version) and reference():
            return True
    return False


def _explain(path: Path, failures: list[str]) -> TensorkeepError:
    """Turn h5py's messages for a file that would not open into an error with a remedy."""
    if any("already open for write" in text or "unable to lock" in text for text in failures):
        return UnavailableError(
            f"{path.name} is held open by a writer, or was left so by one that crashed. Wait for"
            " the writer to close it, write in SWMR mode, or after a crash run `h5clear -s` on it."
        )
    if "truncated file" in failures[0]:
        return CorruptError(
            f"{path.name} is cut off: it is shorter than its header says. Copy it again."
        )
    if "signature not found" not in failures[0]:
        return CorruptError(f"{path.name} is damaged: {failures[0]}. Copy or write it again.")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        return InvalidInputError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
    cause = "it has no HDF5 signature" if head else "it is empty"
    return InvalidInputError(f"{path.name} is not an HDF5 file: {cause}. Choose another file.")
