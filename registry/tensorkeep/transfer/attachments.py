"""HDF5 files stored with a run, as manifests of one blob."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorkeep.errors import ConflictError, InvalidInputError
from tensorkeep.settings import cache_folder
from tensorkeep.store.draft import Content, Draft
from tensorkeep.store.folder import explained
from tensorkeep.store.manifest import Piece, Tensor
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint


def draft_of(path: Path) -> Draft:
    from tensorkeep.samples.inspector import Inspector

    Inspector(path).close()
    size = path.stat().st_size

    def blocks() -> Iterator[memoryview]:
        try:
            with path.open("rb") as file:
                for start in range(0, size, BLOCK):
                    block = file.read(BLOCK)
                    if len(block) != min(BLOCK, size - start):
                        raise ConflictError(f"{path} changed while it was stored. Close it first.")
                    yield memoryview(block)
        except OSError as error:
            raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error

    node = {"t": "ndarray", "index": 0, "dtype": "|u1", "shape": [size]}
    tensor = Tensor("uint8", 1, [size], None, [Piece(0, 0)])
    return Draft(node, [tensor], [Content(size, blocks, steady=False)])


def local_copy(stored: StoredCheckpoint) -> Path:
    """A checked copy in the cache. It is alone in its folder, so its HDF5 links reach no file."""
    blob = stored.manifest.blobs[0]
    path = cache_folder() / "samples" / blob.id / "samples.h5"
    with explained("write", path):
        if not path.exists() or path.stat().st_size != blob.size:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
                with (partial := Path(folder, path.name)).open("wb") as file:
                    file.writelines(stored.whole(0))
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
    return path
