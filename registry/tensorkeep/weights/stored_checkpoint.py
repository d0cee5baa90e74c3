"""Reading a stored checkpoint's tensors as bytes, from any layout of blobs. This needs no torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.errors import CorruptError
from tensorkeep.records import Checkpoint
from tensorkeep.store.manifest import Manifest, Piece, Tensor
from tensorkeep.store.packs import BLOCK, Wanted
from tensorkeep.store.threads import share
from tensorkeep.tasks import aside
from tensorkeep.weights.type_notes import Notes

WINDOW = 8 * BLOCK
"""The size of the buffer for bytes that cannot be read straight into their destination."""
WIDE_WINDOW = 16 * BLOCK
"""For reads of a whole model: a block for each request that may be in flight to a remote store."""


class Span(NamedTuple):
    """Bytes of a tensor, in row-major order from `start`, and where to put them."""

    index: int  # type: ignore[assignment]
    start: int
    into: memoryview


_Range = tuple[int, int, memoryview]
"""A blob's index, an offset in it, and a destination."""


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
class StoredCheckpoint:
    """A checkpoint that is open for reading. `read` fetches and checks blocks of its blobs."""

    checkpoint: Checkpoint
    manifest: Manifest
    read: Callable[[Sequence[Wanted]], None]
    read_ahead: Callable[[Sequence[Wanted]], None] | None = None
    """Like `read`, for blocks that will be read again. None if `read` is as good."""
    remote: bool = False

    @cached_property
    def notes(self) -> Notes:
        return Notes.of(self.manifest.tree)

    @cached_property
    def _held(self) -> set[str]:
        return {blob.id for blob in self.manifest.held(self.checkpoint.slimmed)}

    def is_one_stretch(self, index: int) -> bool:
        """Whether a block of the tensor costs one block to read, as one of a shard's may not."""
        return all(piece.start is None for piece in self.manifest.tensors[index].pieces)

    def fill(self, spans: Iterable[Span]) -> None:
        """Read each span into its destination."""
        self.read_ranges(self._ranges(spans))

    def _ranges(self, spans: Iterable[Span]) -> Iterator[_Range]:
        for index, start, into in spans:
            tensor = self.manifest.tensors[index]
            for piece in tensor.pieces:
                if piece.start is None:
                    yield piece.blob, piece.offset + start, into
                elif position := _position(tensor, piece):
                    low = max(start, position[0])
                    high = min(start + len(into), sum(position))
                    if low < high:
                        offset = piece.offset + low - position[0]
                        yield piece.blob, offset, into[low - start : high - start]
                else:
                    self._fill_from_boxes(tensor, start, into)
                    break

    def _fill_from_boxes(self, tensor: Tensor, start: int, into: memoryview) -> None:
        """Put together the rows that a span touches, for a tensor sharded along a later axis."""
        row = tensor.size // tensor.shape[0]
        first, stop = start // row, -(-(start + len(into)) // row)
        rows = np.empty((stop - first, *tensor.shape[1:], tensor.width), np.uint8)
        for piece in tensor.pieces:
            at, shape = piece.start or [], piece.shape or []
            low, high = max(first, at[0]), min(stop, at[0] + shape[0])
            box = np.empty((max(high - low, 0), *shape[1:], tensor.width), np.uint8)
            if box.size:
                offset = piece.offset + (low - at[0]) * box[0].size
                self.read_ranges([(piece.blob, offset, box.reshape(-1).data)])
                others = (slice(a, a + n) for a, n in zip(at[1:], shape[1:], strict=True))
                rows[low - first : high - first, *others] = box
        into[:] = rows.reshape(-1).data[start - first * row :][: len(into)]

    def read_ranges(self, ranges: Iterable[_Range]) -> None:
        """Read whole blocks in place, the rest via a window."""
        wanted: list[Wanted] = []
        pieces: dict[tuple[int, int], list[tuple[int, memoryview]]] = defaultdict(list)
        for number, offset, into in ranges:
            blob = self.manifest.blobs[number]
            # A copy that arrives slimmed names blobs that it never sent, which may be anyone's.
            if blob.optimizer and blob.id not in self._held:
                raise CorruptError("some of its tensors went when it was slimmed")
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

    def check(self, indices: Iterable[int]) -> None:
        """Read the tensors' blocks and discard them, to find damage before anything changes."""
        blocks: set[tuple[int, int]] = set()
        for tensor in (self.manifest.tensors[index] for index in indices):
            for blob, offset, _, shape in tensor.pieces:
                size = tensor.size if shape is None else math.prod(shape) * tensor.width
                starts = range(offset // BLOCK * BLOCK, offset + size if size else 0, BLOCK)
                blocks.update((blob, start) for start in starts)
        batches: list[list[tuple[int, int, int, int]]] = []
        used = WIDE_WINDOW
        for blob, start in sorted(blocks):
            size = min(BLOCK, self.manifest.blobs[blob].size - start)
            if used + size > WIDE_WINDOW:
                batches.append([])
                used = 0
            batches[-1].append((blob, start, used, size))
            used += size

        def read(drawn: Iterator[list[tuple[int, int, int, int]]]) -> None:
            window = np.empty(WIDE_WINDOW, np.uint8).data
            for batch in drawn:
                reader.read_ranges((blob, at, window[to : to + n]) for blob, at, to, n in batch)

        reader = self._reading_ahead()
        if self.remote:  # One window is put by while the other waits for its replies.
            aside(lambda: share(read, batches, 2))
        else:
            read(iter(batches))

    def _reading_ahead(self) -> "StoredCheckpoint":
        return replace(self, read=self.read_ahead or self.read)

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

    def places(self, index: int) -> list[tuple[Any, ...]]:
        """Where a tensor's pieces lie. Blobs go by content, so equal places hold equal bytes."""
        pieces = self.manifest.tensors[index].pieces
        return [(self.manifest.blobs[piece.blob].id, *piece[1:]) for piece in pieces]

    def whole(self, index: int) -> Iterator[memoryview]:
        """All the bytes of one tensor, as `stream` gives them."""
        return self.stream([(index, 0, self.manifest.tensors[index].size)])
