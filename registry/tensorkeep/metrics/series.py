"""`Series`: one metric's points as arrays, and how it is put together from stored segments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.installed import needed_for
from tensorkeep.metrics.chunks import Segment
from tensorkeep.records import Summary, record

_POINTS = np.dtype([("step", "<i8"), ("value", "<f8"), ("time", "<f8")])


@record("steps", "values", eq=False)
class Series:
    """One metric's points as NumPy arrays of one length, from `Registry.series`.

    `len` counts the points. Indexing by a slice, a mask or an array of positions gives a `Series`.

    Attributes:
        steps: The step of each point, as int64.
        values: The values as logged, NaN and infinities included, as float64.
        times: When each was logged, in seconds since the epoch.

    Example:
        loss = registry.series("detector", "loss")
        print(loss[loss.steps > 500].summary().mean)
    """

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, which: Any) -> "Series":
        """Select points by a slice, a mask or an array of positions."""
        return Series(self.steps[which], self.values[which], self.times[which])

    def summary(self) -> Summary:
        """Work out the statistics of the values.

        Returns:
            The count, mean, spread and range of the finite values, the last value, and how many
            are not finite.
        """
        finite = self.values[np.isfinite(self.values)]
        last = float(self.values[-1]) if len(self) else math.nan
        if not len(finite):
            return Summary(0, math.nan, math.nan, math.nan, math.nan, last, len(self))
        with np.errstate(over="ignore", invalid="ignore"):
            mean, std, low, high = map(
                float, (finite.mean(), finite.std(), finite.min(), finite.max())
            )
        return Summary(len(finite), mean, std, low, high, last, len(self) - len(finite))

    def downsample(self, points: int = 2000) -> "Series":
        """Pick few enough points to draw, without losing spikes.

        Args:
            points: About how many finite points to keep.

        Returns:
            The first and last points; and of each stretch between them the lowest, the highest,
            and one NaN or infinity if it has any. A series that is short enough is returned as is.
        """
        if len(self) <= points:
            return self
        with needed_for("`downsample`"):
            from tsdownsample import MinMaxDownsampler

        bins = max(points // 2, 2)
        is_finite = np.isfinite(self.values)
        finite, other = np.flatnonzero(is_finite), np.flatnonzero(~is_finite)
        if len(finite) > 2 * bins:
            finite = finite[MinMaxDownsampler().downsample(self.values[finite], n_out=2 * bins)]
        other = other[np.unique(other * bins // len(self), return_index=True)[1]]
        return self[np.unique(np.concatenate([[0, len(self) - 1], finite, other]))]


def _replaced(earlier: NDArray[Any], segment: Segment, own: NDArray[Any]) -> NDArray[np.bool_]:
    """Mask the `earlier` points of a metric that a segment with the points `own` replaces."""
    steps: NDArray[np.int64] = earlier["step"]
    redone: NDArray[np.bool_] = steps >= own["step"][0] if len(own) else np.zeros(len(steps), bool)
    if segment.restored_step is None:
        return redone if len(own) else steps > (segment.rewound_to or 0)
    # Points logged before the restored checkpoint was saved led to it, so they stay. Times are
    # compared too, since the metric may count iterations while the checkpoints count epochs.
    if segment.rewound_to is not None:
        redone |= earlier["time"] > segment.restored_from
    return redone & (steps > segment.restored_step)


def assemble(segments: Sequence[tuple[Segment, bytes]], *, abandoned: bool = False) -> Series:
    """Join a metric's packed points into a series with one point for each step, in rising order.

    With `abandoned`, give instead the points that a rewind or a repeat replaced, in logging order.
    """
    parts = [np.frombuffer(packed, _POINTS) for _, packed in segments]
    logged = np.frombuffer(b"".join(packed for _, packed in segments), _POINTS)
    gone, start = np.zeros(len(logged), bool), 0
    for (segment, _), part in zip(segments, parts, strict=True):
        if start and (len(part) or segment.rewound_to is not None):
            gone[:start] |= _replaced(logged[:start], segment, part)
        start += len(part)
    line = np.flatnonzero(~gone)
    steps = logged["step"][line]
    if not (steps[1:] > steps[:-1]).all():
        line = line[::-1][np.unique(steps[::-1], return_index=True)[1]]
    if abandoned:
        line = np.delete(np.arange(len(logged)), line)
    return Series(logged["step"][line], logged["value"][line], logged["time"][line])
