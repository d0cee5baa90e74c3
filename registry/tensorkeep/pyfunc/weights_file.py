"""Loading a safetensors file by the rules of `load_into`: for wrappers, prefixes and ties."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file

from tensorkeep.records import Checkpoint
from tensorkeep.store.manifest import BlobRef, Label, Manifest, Piece, Tensor
from tensorkeep.store.packs import Wanted
from tensorkeep.weights.load.into_module import load_into
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint


@dataclass(frozen=True)
class _File:
    """Stands for the checkpoint, of which a load uses only this much."""

    name: str
    slimmed: bool = False

    def __str__(self) -> str:
        return self.name


def load_file_into(path: Path, model: torch.nn.Module) -> None:
    """Read the file as a stored checkpoint that has a blob for each tensor."""
    weights = load_file(path)
    raw, tensors, blobs, nodes = [], [], [], []
    for index, each in enumerate(weights.values()):
        raw.append(each.reshape(-1).view(torch.uint8).numpy().data)
        dtype = str(each.dtype).removeprefix("torch.")
        tensors.append(Tensor(dtype, each.element_size(), [*each.shape], None, [Piece(index, 0)]))
        blobs.append(BlobRef(str(index), each.nbytes, optimizer=False))
        nodes.append({"t": "tensor", "index": index})

    def read(wanted: Sequence[Wanted]) -> None:
        for blob, start, into in wanted:
            into[:] = raw[int(blob)][start : start + len(into)]

    # The names are normalized already, so no wrappers are to be guessed from them.
    root = {"t": "dict", "keys": list(weights), "items": nodes, "wrappers": {}}
    manifest = Manifest("", 0, Label("", "", None), root, tensors, blobs)
    stored = StoredCheckpoint(cast(Checkpoint, _File(path.name)), manifest, read)
    load_into(stored, model, key=None, strict=True)
