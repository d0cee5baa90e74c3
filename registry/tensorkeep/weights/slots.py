"""Which blobs of two checkpoints hold the same tensors, so that one can be the other's base."""

from typing import NamedTuple

from tensorkeep.store import delta
from tensorkeep.store.manifest import Manifest
from tensorkeep.weights.entries import tensor_paths


class Slot(NamedTuple):
    blob: str
    width: int
    """Bytes per element, as the codec is to take them."""
    optimizer: bool


def slots(manifest: Manifest) -> dict[tuple[object, ...], Slot]:
    """Each blob, by its place in the state.

    Two checkpoints' blobs with the same key hold the same tensors, and have the same size.
    """
    found: dict[tuple[object, ...], Slot] = {}
    seen = set()
    for where, index in tensor_paths(manifest.tree):
        tensor = manifest.tensors[index]
        width = tensor.width // 2 if tensor.dtype.startswith("complex") else tensor.width
        for number, piece in enumerate(tensor.pieces):
            if piece.blob not in seen:
                seen.add(piece.blob)
                blob = manifest.blobs[piece.blob]
                slot = Slot(blob.id, width if width in delta.WIDTHS else 1, blob.optimizer)
                found[where, number, tensor.dtype, blob.size] = slot
    return found
