"""The bytes of a stored checkpoint's tensors, however they are spread over blobs. No torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkeep.records import Checkpoint
from tensorkeep.store.manifest import Manifest, Piece, Tensor
from tensorkeep.store.packs import BLOCK, Wanted
from tensorkeep.vault.reading import read_blobs, read_manifest
from tensorkeep.vault.vault import Vault

WINDOW = 8 * BLOCK
"""The memory that passes bytes which cannot be read straight to their place."""


class Span(NamedTuple):
    """Bytes of a tensor, in row-major order from `start`, and where to put them."""

    index: int  # type: ignore[assignment]
    start: int
    into: memoryview


def _position(tensor: Tensor, piece: Piece) -> tuple[int, int] | None:
    """The piece's offset and length among the tensor's bytes; None if it is not one stretch."""
    if piece.start is None or piece.shape is None:
        return 0, tensor.size
    split = next((axis for axis, size in enumerate(piece.shape) if size != 1), len(piece.shape))
    if piece.shape[split + 1 :] != tensor.shape[split + 1 :]:
        return None
    offset = sum(at * math.prod(tensor.shape[axis + 1 :]) for axis, at in enumerate(piece.start))
    return offset * tensor.width, math.prod(piece.shape) * tensor.width


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    manifest: Manifest
    read: Callable[[Sequence[Wanted]], None]

    @staticmethod
    def open(vault: Vault, checkpoint: Checkpoint) -> "Stored":
        manifest = read_manifest(vault.store, checkpoint.id)
        return Stored(checkpoint, manifest, partial(read_blobs, vault))

    def fill(self, spans: Iterable[Span]) -> None:
        ranges = []
        for index, start, into in spans:
            tensor = self.manifest.tensors[index]
            for piece in tensor.pieces:
                if piece.start is None:
                    ranges.append((piece.blob, piece.offset + start, into))
                elif position := _position(tensor, piece):
                    low = max(start, position[0])
                    high = min(start + len(into), sum(position))
                    if low < high:
                        offset = piece.offset + low - position[0]
                        ranges.append((piece.blob, offset, into[low - start : high - start]))
                else:
                    self._fill_from_boxes(tensor, start, into)
                    break
        self.read_ranges(ranges)

    def _fill_from_boxes(self, tensor: Tensor, start: int, into: memoryview) -> None:
        """Put together the rows that a span touches, for a tensor sharded along a later axis."""
        row = tensor.size // tensor.shape[0]
        first, stop = start // row, -(-(start + len(into)) // row)
        rows = np.empty((stop - first, *tensor.shape[1:], tensor.width), np.uint8)
        for piece in tensor.pieces:
            at, shape = piece.start or [], piece.shape or []
            low, high = max(first, at[0]), min(stop, at[0] + shape[0])
            if (
                low < high
                and (box := np.empty((high - low, *shape[1:], tensor.width), np.uint8)).size
            ):
                offset = piece.offset + (low - at[0]) * box[0].size
                self.read_ranges([(piece.blob, offset, box.reshape(-1).data)])
                others = (slice(a, a + n) for a, n in zip(at[1:], shape[1:], strict=True))
                rows[low - first : high - first, *others] = box
        into[:] = rows.reshape(-1).data[start - first * row :][: len(into)]

    def read_ranges(self, ranges: Iterable[tuple[int, int, memoryview]]) -> None:
        """Read (blob index, offset, destination): whole blocks in place, the rest via a window."""
        wanted: list[Wanted] = []
        pieces: dict[tuple[int, int], list[tuple[int, memoryview]]] = defaultdict(list)
        for number, offset, into in ranges:
            blob = self.manifest.blobs[number]
            while into:
                inside = offset % BLOCK
                whole = len(into) if offset + len(into) == blob.size else len(into) // BLOCK * BLOCK
                if whole and not inside:
                    count = whole
                    wanted.append(Wanted(blob.id, offset, into[:count]))
                else:
                    count = min(len(into), BLOCK - inside)
                    pieces[number, offset - inside].append((inside, into[:count]))
                offset, into = offset + count, into[count:]
        while wanted or pieces:
            copies, room = [], WINDOW
            while pieces and room > 0:
                (number, start), parts = pieces.popitem()
                blob = self.manifest.blobs[number]
                block = np.empty(min(BLOCK, blob.size - start), np.uint8).data
                wanted.append(Wanted(blob.id, start, block))
                copies.append((block, parts))
                room -= len(block)
            self.read(wanted)
            wanted = []
            for block, parts in copies:
                for inside, into in parts:
                    into[:] = block[inside : inside + len(into)]

    def stream(self, ranges: Iterable[tuple[int, int, int]]) -> Iterator[memoryview]:
        """The bytes of (tensor index, start, stop) end to end, in new buffers of at most WINDOW."""
        spans: list[Span] = []
        window, used = np.empty(WINDOW, np.uint8).data, 0
        for index, start, stop in ranges:
            while start < stop:
                count = min(stop - start, WINDOW - used)
                spans.append(Span(index, start, window[used : used + count]))
                start, used = start + count, used + count
                if used == WINDOW:
                    self.fill(spans)
                    yield window
                    spans, window, used = [], np.empty(WINDOW, np.uint8).data, 0
        if spans:
            self.fill(spans)
            yield window[:used]

    def whole(self, index: int) -> Iterator[memoryview]:
        return self.stream([(index, 0, self.manifest.tensors[index].size)])
