"""Reading a box, such as one rank's shard, out of a stored tensor that was sharded in any way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkeep.store.manifest import Piece
from tensorkeep.weights.stored_checkpoint import WINDOW, Span, StoredCheckpoint


@dataclass(frozen=True)
class CroppedCheckpoint(StoredCheckpoint):
    """A checkpoint in which `crop` makes a box readable as if it were one more tensor."""

    _boxes: dict[int, tuple[int, list[int]]] = field(default_factory=dict)

    @staticmethod
    def of(stored: StoredCheckpoint) -> "CroppedCheckpoint":
        manifest = replace(stored.manifest, tensors=stored.manifest.tensors.copy())
        return CroppedCheckpoint(
            stored.checkpoint, manifest, stored.read, stored.read_ahead, stored.remote
        )

    def crop(self, index: int, start: Sequence[int], shape: Sequence[int]) -> int:
        """Add the box at `start` of a tensor, and return the index to read it by."""
        tensors, box = self.manifest.tensors, ([*start], [*shape])
        whole = tensors[index]
        if box[1] == whole.shape:
            return index
        pieces = [Piece(p.blob, p.offset) for p in whole.pieces if (p.start, p.shape) == box]
        if not pieces and all(shape):
            self._boxes[len(tensors)] = index, box[0]
            pieces = whole.pieces
        tensors.append(whole._replace(shape=box[1], memory_format=None, pieces=pieces))
        return len(tensors) - 1

    def is_one_stretch(self, index: int) -> bool:
        return index not in self._boxes and super().is_one_stretch(index)

    def check(self, indices: Iterable[int]) -> None:
        """A box has the pieces of its whole tensor, so only `fill` knows which bytes it needs."""
        wanted, tensors = {*indices}, self.manifest.tensors
        super().check(wanted - self._boxes.keys())
        boxes = ((index, 0, tensors[index].size) for index in sorted(wanted & self._boxes.keys()))
        for _ in self._reading_ahead().stream(boxes):
            pass

    def fill(self, spans: Iterable[Span]) -> None:
        direct = []
        for span in spans:
            if span.index not in self._boxes:
                direct.append(span)
                continue
            index, start = self._boxes[span.index]
            whole, box = self.manifest.tensors[index], self.manifest.tensors[span.index]
            if box.shape[1:] == whole.shape[1:]:
                row = whole.size // whole.shape[0]
                direct.append(Span(index, start[0] * row + span.start, span.into))
            else:
                self._fill_from_rows(span)
        super().fill(direct)

    def _fill_from_rows(self, span: Span) -> None:
        """For a box that is cut along a later axis: read whole rows, a window at a time."""
        index, start = self._boxes[span.index]
        whole, box = self.manifest.tensors[index], self.manifest.tensors[span.index]
        whole_row, row = whole.size // whole.shape[0], box.size // box.shape[0]
        columns = [slice(at, at + n) for at, n in zip(start[1:], box.shape[1:], strict=True)]
        at, into = span.start, span.into
        while into:
            first, skipped = divmod(at, row)
            count = min(max(WINDOW // whole_row, 1), -(-(skipped + len(into)) // row))
            rows = np.empty((count, *whole.shape[1:], whole.width), np.uint8)
            super().fill([Span(index, (start[0] + first) * whole_row, rows.reshape(-1).data)])
            part = np.ascontiguousarray(rows[:, *columns]).reshape(-1).data[skipped:][: len(into)]
            into[: len(part)] = part
            at, into = at + len(part), into[len(part) :]
