"""Which two axes of an array make the image, and where the other axes are cut."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkeep_dashboard.components.pictures.axes import Axes
from tensorkeep_dashboard.components.pictures.fields import Field
from tensorkeep_dashboard.components.pictures.pixels import Values

WHOLE_PIXELS = 8192 * 4096
WINDOW = 2048


@dataclass(frozen=True)
class Plane:
    """The two-dimensional part of an array that is shown as an image.

    Axes are counted in `axes.grid` and from its end, so that they mean the same in a scan and in
    its label, wherever each has its channels.

    Attributes:
        along: The axis that a volume is sliced along: -3, -2 or -1. None takes the likeliest.
        positions: Where each axis is cut; or for the two that are shown, where a window starts.
        side: A plane with a longer side is thinned out.
    """

    axes: Axes
    along: int | None = None
    positions: Mapping[int, int] = field(default_factory=dict)
    side: int = 1400

    @property
    def across(self) -> int | None:
        """The axis that is sliced; None unless it is a volume."""
        return (self.along or self.axes.depth - 3) if self.axes.is_volume else None

    @property
    def shown(self) -> list[int]:
        """The axes of the rows and of the columns."""
        return [axis for axis in (-3, -2, -1) if axis != self.across][-2:]

    @property
    def windowed(self) -> bool:
        return math.prod(self.axes.grid[axis] for axis in self.shown) > WHOLE_PIXELS

    def position(self, axis: int) -> int:
        """Where an axis is cut: by default in the middle of a volume, and otherwise at 0."""
        size = self.axes.grid[axis]
        return min(self.positions.get(axis, size // 2 if axis == self.across else 0), size - 1)

    @property
    def spans(self) -> list[range]:
        """The rows and the columns that are shown."""
        spans = [range(self.axes.grid[axis]) for axis in self.shown]
        if self.windowed:
            starts = map(self.position, self.shown)
            spans = [span[i : i + WINDOW] for span, i in zip(spans, starts, strict=True)]
        return [span[:: math.ceil(len(span) / self.side)] for span in spans]

    def through(self, other: Axes) -> "Plane":
        """The same place in an array that fits this one."""
        positions = {
            axis: int((self.position(axis) + 0.5) * other.grid[axis] / self.axes.grid[axis])
            for axis in range(-len(other.grid), 0)
        }
        return replace(self, axes=other, along=self.across, positions=positions)

    def read(self, array: Field, channel: int | None = None) -> Values:
        """Read rows × columns × channels: all of them, or only `channel`."""
        return self.read_spans(array, dict(zip(self.shown, self.spans, strict=True)), channel)

    def read_slices(self, array: Field, slices: range, channel: int | None = None) -> Values:
        """Read slices × rows × columns × channels of a volume."""
        assert self.across is not None
        spans = {self.across: slices, **dict(zip(self.shown, self.spans, strict=True))}
        return self.read_spans(array, spans, channel)

    def resample(self, array: Field, axes: Axes, channel: int | None = None) -> Values:
        """Read an array that fits this one, taking its nearest value for each shown pixel."""
        spans, picks = {}, []
        for axis, span in zip(self.shown, self.spans, strict=True):
            ratio = axes.grid[axis] / self.axes.grid[axis]
            wanted = ((np.array(span) + 0.5) * ratio).astype(int)
            step = max(1, int(span.step * ratio))
            spans[axis] = range(wanted[0], wanted[-1] + 1, step)
            picks.append((wanted - wanted[0]) // step)
        return self.through(axes).read_spans(array, spans, channel)[np.ix_(*picks)]

    def read_spans(self, array: Field, spans: Mapping[int, range], channel: int | None) -> Values:
        spatial, channel_axis = self.axes.spatial, self.axes.channel_axis
        index = [slice(None)] * len(self.axes.shape)
        for axis in range(-len(spatial), 0):
            span = spans.get(axis) or range(self.position(axis), self.position(axis) + 1)
            index[spatial[axis]] = slice(span.start, span.stop, span.step)
        if channel is not None and channel_axis is not None:
            channel = min(channel, self.axes.channel_count - 1)
            index[channel_axis] = slice(channel, channel + 1)
        values = array.numbers(tuple(index))
        values = np.moveaxis(values, [spatial[axis] for axis in spans], range(len(spans)))
        return values.reshape(*map(len, spans.values()), -1)
