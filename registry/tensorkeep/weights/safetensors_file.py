"""A checkpoint's normalized weights as the bytes of a safetensors file, made as they are read."""

import json
import struct
from collections.abc import Iterable, Iterator

from tensorkeep.errors import InvalidInputError
from tensorkeep.weights.entries import Entry, find_weights, is_tensor, tensor_indices
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class SafetensorsFile:
    """The header, size and bytes of the file, of which any range can be read.

    Tied tensors are written under each of their names, so any reader loads the file strictly.

    The format holds only tensors. An entry of plain data, such as an `_extra_state`, is left out
    and named in the file's metadata under `omitted`. A tensor that the format cannot hold is
    refused.
    """

    def __init__(
        self, stored: StoredCheckpoint, key: str | Entry | None = None, strip: Iterable[str] = ()
    ) -> None:
        self._stored = stored
        root = stored.manifest.tree
        entry = key if isinstance(key, Entry) else find_weights(root, key, stored.checkpoint)
        items, tensors = entry.items, stored.manifest.tensors
        indices: dict[str, int] = {}
        self.omitted: list[str] = []
        for saved, name in entry.names(strip).keys.items():
            node = items[saved]
            if is_tensor(node) and tensors[node["index"]].dtype in _DTYPES:
                indices[name] = node["index"]
            elif tensor_indices(node) and not name.endswith("_extra_state"):
                raise InvalidInputError(
                    f"{saved!r} in {stored.checkpoint} has a layout or dtype that safetensors "
                    "lacks. Export it as .pt, or read it with `weights`."
                )
            else:
                self.omitted.append(name)
        metadata = {"format": "pt", "checkpoint": stored.checkpoint.ref}
        if self.omitted:
            metadata["omitted"] = json.dumps(self.omitted)
        header: dict[str, object] = {"__metadata__": metadata}
        self._ranges, offset = [], 0
        # Widest first, so that each tensor is aligned for a reader that maps the file.
        for name, index in sorted(indices.items(), key=lambda item: -tensors[item[1]].width):
            tensor, dtype = tensors[index], _DTYPES[tensors[index].dtype]
            end = offset + tensor.size
            header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
            self._ranges.append((index, offset, end))
            offset = end
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = struct.pack("<Q", len(text)) + text
        self.size = len(self.header) + offset

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes | memoryview]:
        """The file's bytes from `start` up to `stop`, checked, in bounded memory."""
        stop = self.size if stop is None else stop
        if start < len(self.header):
            yield self.header[start:stop]
        start, stop = start - len(self.header), stop - len(self.header)
        yield from self._stored.stream(
            (index, max(start, low) - low, min(stop, high) - low)
            for index, low, high in self._ranges
        )
