"""Files stored with a run, as manifests of one blob."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blake3 import blake3
from numpy.typing import NDArray

from tensorkeep.errors import ConflictError, InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.refs import MAX_NAME
from tensorkeep.store.cached_files import cached_file
from tensorkeep.store.draft import Content, Draft
from tensorkeep.store.manifest import Piece, Tensor
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

_LONGEST_FILE_NAME = 255


def check_samples_name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or len(name) > MAX_NAME:
        raise InvalidInputError(
            f"Samples are named by printable text of 1 to {MAX_NAME} characters, such as "
            f"'predictions'; got {name!r:.80}."
        )
    return str.__str__(name)


def name_of(path: Path) -> str:
    """The file's name, with escapes for the bytes that are not UTF-8."""
    return os.fsencode(path.name).decode(errors="backslashreplace")


def draft_of_samples(path: Path) -> Draft:
    from tensorkeep.samples.inspector import Inspector

    Inspector(path).close()
    return _draft_of_file(path, may_grow=False)


def draft_of_any(path: Path) -> tuple[Draft, bool]:
    """The draft, and whether it is plain: any other file than HDF5 that can be opened."""
    try:
        return draft_of_samples(path), False
    except (TensorkeepError, OSError, ValueError):
        return _draft_of_file(path, may_grow=True), True


def draft_of_arrays(arrays: Mapping[str, NDArray[Any]]) -> Draft:
    from tensorkeep.samples.hdf5_writer import samples_file

    data = samples_file(arrays)
    starts = range(0, len(data), BLOCK)
    return _draft(len(data), lambda: (data[at : at + BLOCK] for at in starts), steady=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise NotFoundError(f"No file at {path}. Check the path.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error


def _draft_of_file(path: Path, *, may_grow: bool) -> Draft:
    """With `may_grow`, as a log does, what is appended from now on is left out."""
    with _reading(path):
        status = path.stat()
        size = status.st_size
        if stat.S_ISDIR(status.st_mode):
            raise InvalidInputError(f"{path} is a folder. Attach its files, or an archive of it.")
        if not stat.S_ISREG(status.st_mode) or (not size and _hides_its_size(path)):
            raise InvalidInputError(
                f"{path} is not a regular file. Copy what it gives into one, and attach that."
            )

    def blocks() -> Iterator[memoryview]:
        with _reading(path), path.open("rb") as file:
            for start in range(0, size, BLOCK):
                expected = min(BLOCK, size - start)
                block = file.read(expected if may_grow else BLOCK)
                if len(block) != expected:
                    raise ConflictError(f"{path} changed while it was stored. Close it first.")
                yield memoryview(block)

    return _draft(size, blocks, steady=False)


def _hides_its_size(path: Path) -> bool:
    """Whether it only seems empty, as the files in /proc do."""
    with path.open("rb") as file:
        return bool(file.read(1)) and not path.stat().st_size


def _draft(size: int, blocks: Callable[[], Iterable[memoryview]], *, steady: bool) -> Draft:
    node = {"t": "ndarray", "index": 0, "dtype": "|u1", "shape": [size]}
    tensor = Tensor("uint8", 1, [size], None, [Piece(0, 0)] if size else [])
    return Draft(node, [tensor], [Content(size, blocks, steady=steady)] if size else [])


def local_copy(stored: StoredCheckpoint) -> Path:
    """A checked copy in the cache. It is alone in its folder, so its HDF5 links reach no file."""
    manifest = stored.manifest
    key, name = "".join(blob.id for blob in manifest.blobs), "samples.h5"
    if manifest.label.plain or not key.isalnum():
        name = _file_name(manifest.label.file or "")
        key = blake3(ascii((key, name)).encode()).hexdigest(20)
    return cached_file(key, name, manifest.tensors[0].size, stored.whole(0))


def _file_name(name: str) -> str:
    """What another client chose, as a name that stays in its folder. A long one keeps its end."""
    encoding = sys.getfilesystemencoding()
    last = name.rpartition("/")[2].replace("\0", "_").encode(encoding, "replace")
    name = last[-_LONGEST_FILE_NAME:].decode(encoding, "ignore")
    return "file" if name in ("", ".", "..") else name
