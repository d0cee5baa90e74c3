"""One metric's points as arrays: the line that counts, its statistics, and a version to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.catalog.points import Segment
from tensorkeep.records import Summary

_POINTS = np.dtype([("step", "<i8"), ("value", "<f8"), ("time", "<f8")])


@dataclass(frozen=True, eq=False)
class Series:
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]
    """Seconds since the epoch."""

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, which: Any) -> "Series":
        """By a slice, a mask or an array of positions."""
        return Series(self.steps[which], self.values[which], self.times[which])

    def summary(self) -> Summary:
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
        """About that many points. Each stretch keeps its extremes, and one NaN or infinity."""
        if len(self) <= points:
            return self
        from tsdownsample import MinMaxDownsampler

        bins = max(points // 2, 2)
        is_finite = np.isfinite(self.values)
        finite, other = np.flatnonzero(is_finite), np.flatnonzero(~is_finite)
        if len(finite) > 2 * bins:
            finite = finite[MinMaxDownsampler().downsample(self.values[finite], n_out=2 * bins)]
        other = other[np.unique(other * bins // len(self), return_index=True)[1]]
        return self[np.unique(np.concatenate([[0, len(self) - 1], finite, other]))]


def _replaced(earlier: NDArray[Any], segment: Segment, own: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of a metric's earlier points a segment abandons. `own` are the segment's."""
    steps: NDArray[np.int64] = earlier["step"]
    redone: NDArray[np.bool_] = steps >= own["step"][0] if len(own) else np.zeros(len(steps), bool)
    if segment.restored_step is None:
        return redone if len(own) else steps > (segment.rewound_to or 0)
    # What was logged up to the restored checkpoint led to it, and stays. The times tell, also
    # where the metric counts iterations and the checkpoints count epochs.
    if segment.rewound_to is not None:
        redone |= earlier["time"] > segment.restored_from
    return redone & (steps > segment.restored_step)


def assemble(segments: Sequence[tuple[Segment, bytes]], *, abandoned: bool = False) -> Series:
    """The line by step; or, in logging order, the points that a rewind or a repeat replaced."""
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
