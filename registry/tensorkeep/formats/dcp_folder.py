"""Read a folder that `torch.distributed.checkpoint` wrote, as whole tensors."""

import io
import math
from pathlib import Path
from typing import Any

import torch

from tensorkeep.formats import torch_save
from tensorkeep.formats.budget import MAX_DEPTH, SKIM_BYTES, Budget, UnreadableError, part
from tensorkeep.formats.pickle_parser import parse
from tensorkeep.formats.unpickle import to_plain

METADATA = ".metadata"


def load(folder: Path, inert: set[str], *, skim: bool = False) -> dict[str, Any]:
    """The state that was given to `dcp.save`, nested as it was."""
    with part(folder / METADATA), (folder / METADATA).open("rb") as file:
        size = (folder / METADATA).stat().st_size
        metadata = to_plain(parse(file, size), set())
    budget = Budget(size + sum(f.stat().st_size for f in folder.glob("*.distcp")), "tensors")
    places = {
        (index["fqn"], tuple(index.get("offset") or ())): place
        for index, place in metadata["storage_data"]
    }

    def read(name: str, offsets: tuple[int, ...] = ()) -> Any:
        place = places[name, offsets]
        if place.get("transform_descriptors"):
            raise UnreadableError("was written through a DCP extension; save it without one")
        path = folder / place["relative_path"]
        if path.parent != folder:
            raise UnreadableError("refers to a file outside its folder")
        with part(path), path.open("rb") as file:
            offset, length = place["offset"], place["length"]
            if not 0 <= offset <= offset + length <= path.stat().st_size:
                raise EOFError("the file ends inside a tensor")
            budget.spend(length)
            file.seek(offset)
            return torch_save.load(io.BytesIO(file.read(length)), inert)

    def assemble(name: str, entry: dict[str, Any]) -> torch.Tensor:
        dtype, shape = entry["properties"]["__state__"][0], _size(entry["size"])
        chunks = {
            tuple(_size(chunk["offsets"])): _size(chunk["sizes"])
            for chunk in entry["chunks"]
            if 0 not in _size(chunk["sizes"])
        }
        if sum(map(math.prod, chunks.values())) != math.prod(shape):
            raise UnreadableError(f"has shards that do not add up to the tensor {name!r}")
        nbytes = math.prod(shape) * dtype.itemsize
        budget.spend(nbytes)
        if skim and nbytes > SKIM_BYTES:
            return torch.empty(shape, dtype=dtype, device="meta")
        whole = torch.zeros(shape, dtype=dtype)
        for offsets, sizes in chunks.items():
            piece = read(name, offsets)
            region = whole[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))]
            if (piece.shape, piece.dtype) != (sizes, dtype) or region.shape != sizes:
                raise ValueError(f"a shard of {name!r} does not fit")
            region.copy_(piece)
        return whole

    state: dict[str, Any] = {}
    paths = metadata.get("planner_data") or {}
    for name, entry in metadata["state_dict_metadata"].items():
        value = assemble(name, entry) if "chunks" in entry else read(name)
        _put(state, paths.get(name, (name,)), value, budget)
    return state


def _size(value: Any) -> torch.Size:
    """A shape or offsets from the metadata, checked to be a few non-negative integers."""
    if not isinstance(value, torch.Size) or len(value) > 64 or min(value, default=0) < 0:
        raise ValueError("a tensor's shape is not made of counts")
    return value


def _put(state: Any, path: Any, value: Any, budget: Budget) -> None:
    """Set a value by its path, in which text leads into a dict and a number into a list."""
    if not (0 < len(path) <= MAX_DEPTH and all(isinstance(key, str | int) for key in path)):
        raise ValueError("an entry has no proper path")
    fillings: list[Any] = [[] if isinstance(key, int) else {} for key in path[1:]]
    for key, filling in zip(path, [*fillings, value], strict=True):
        if isinstance(state, list):
            budget.spend(64 * max(key + 1 - len(state), 0))
            state.extend([None] * (key + 1 - len(state)))
        else:
            state.setdefault(key, None)
        if state[key] is None:
            state[key] = filling
        state = state[key]
