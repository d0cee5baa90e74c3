"""Which two axes of an array make the image, and where the other axes are cut."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorkeep_dashboard.views.samples.fields import Field, Index

WHOLE_PIXELS = 8192 * 4096
WINDOW = 2048


def channel_choices(shape: tuple[int, ...]) -> list[str]:
    """Where the channels could be, the likeliest first."""
    if len(shape) < 3:
        return ["none"]
    sizes = {"last": shape[-1], "first": shape[-3]}
    return [*(where for where, size in sizes.items() if size in (1, 3, 4)), "none"]


@dataclass(frozen=True)
class Plane:
    """The two-dimensional part of an array that is shown as an image.

    `across` is the axis that a volume is sliced along, and `positions` says where each axis is
    cut. A plane with a side longer than `side` is thinned out, and of a huge one only a window
    is read.
    """

    shape: tuple[int, ...]
    channels: str
    across: int | None = None
    positions: Mapping[int, int] = field(default_factory=dict)
    side: int = 1400

    @property
    def spatial(self) -> list[int]:
        channel = {"first": len(self.shape) - 3, "last": len(self.shape) - 1}.get(self.channels)
        return [axis for axis in range(len(self.shape)) if axis != channel]

    @property
    def axes(self) -> list[int]:
        """The axes of the rows and of the columns."""
        return [axis for axis in self.spatial if axis != self.across][-2:]

    @property
    def windowed(self) -> bool:
        return math.prod(self.shape[axis] for axis in self.axes) > WHOLE_PIXELS

    def position(self, axis: int) -> int:
        """Where an axis is cut: by default in the middle of a volume, and otherwise at 0."""
        volume = axis not in self.axes and len(self.spatial) == 3 == len(self.shape)
        position = self.positions.get(axis, self.shape[axis] // 2 if volume else 0)
        return min(position, self.shape[axis] - 1)

    @property
    def spans(self) -> list[range]:
        """The rows and the columns that are shown."""
        spans = [range(self.shape[axis]) for axis in self.axes]
        if self.windowed:
            starts = map(self.position, self.axes)
            spans = [span[i : i + WINDOW] for span, i in zip(spans, starts, strict=True)]
        return [span[:: math.ceil(len(span) / self.side)] for span in spans]

    @property
    def index(self) -> Index:
        index: list[int | slice] = [slice(None)] * len(self.shape)
        for axis in self.spatial:
            index[axis] = self.position(axis)
        for axis, span in zip(self.axes, self.spans, strict=True):
            index[axis] = slice(span.start, span.stop, span.step)
        return tuple(index)

    def read(self, image: Field) -> NDArray[np.float64]:
        """Read the plane as rows × columns × channels."""
        values = image.numbers(self.index)
        if self.channels == "first":
            channel = len(self.shape) - 3
            values = np.moveaxis(values, sum(axis < channel for axis in self.axes), -1)
        return values.reshape(*map(len, self.spans), -1)

    def covers(self, other: Field) -> bool:
        """Whether `other` has one value for each pixel of the whole array."""
        own = [self.shape[axis] for axis in self.spatial if self.shape[axis] > 1]
        return "image" in other.views and own == [size for size in other.shape if size > 1]

    def read_cover(self, other: Field) -> NDArray[np.float64]:
        index = self.index
        parts = (index[axis] for axis in self.spatial if self.shape[axis] > 1)
        values = other.numbers(tuple(next(parts) if size > 1 else 0 for size in other.shape))
        return values.reshape(*map(len, self.spans))
