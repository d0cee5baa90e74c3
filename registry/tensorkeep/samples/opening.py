"""Opens an HDF5 file for reading, or names the reason why it cannot be opened."""

import os
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc, bitshuffle, LZ4, Zstandard and others)

from tensorkeep.errors import (
    CorruptError,
    InvalidInputError,
    NotFoundError,
    TensorkeepError,
    UnavailableError,
)

# No lock at first: a reader's lock would stop a training job from opening its own file.
# The last two serve a file that this process already has open, whose flags must be matched.
_MODES: tuple[dict[str, Any], ...] = (
    {"locking": False},
    {"locking": False, "swmr": True},
    {},
    {"swmr": True},
)


def open_file(path: Path) -> h5py.File:
    if not path.exists():
        raise NotFoundError(f"No file at {path}. Check the path.")
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a file. Name one HDF5 file.")
    if not os.access(path, os.R_OK):
        raise UnavailableError(f"{path} may not be read by this user. Check its permissions.")
    failures = []
    for mode in _MODES:
        try:
            return h5py.File(path, "r", **mode)
        except OSError as error:
            failures.append(str(error))
    raise _explain(path, failures)


def _explain(path: Path, failures: list[str]) -> TensorkeepError:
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
