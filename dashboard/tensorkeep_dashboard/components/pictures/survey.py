"""What a whole volume holds, so that its scale and its colours are the same in every slice."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

import tensorkeep as tk
from tensorkeep_dashboard.components.pictures.axes import Axes
from tensorkeep_dashboard.components.pictures.fields import HEAT_WORDS, MASK_WORDS, Field
from tensorkeep_dashboard.components.pictures.pixels import Values
from tensorkeep_dashboard.components.pictures.plane import Plane

Kind = Literal["mask", "regions", "heat"]

_WHOLE_VALUES = 2**24
_READ_VALUES = 2**22
_VISITED_VALUES = 2**26
_SORTED_VALUES = 2**20
_FEW_LABELS = 20


@dataclass(frozen=True)
class Survey:
    """Of a volume with over 16 million values, evenly spaced slices stand for the whole.

    Attributes:
        bright: `high` without the brightest ten-thousandth, which would dim the rest of a scan.
        kind: What the values look like: labels or one-hot classes, overlapping regions with a
            channel each, or a quantity.
        fullest: The slice in which, as a mask, it marks the most pixels.
    """

    low: float
    high: float
    bright: float
    kind: Kind
    fullest: int


def survey(array: Field, plane: Plane, channel: int | None = None) -> Survey:
    """Survey the volume that `plane` cuts, or the plane itself if it cuts none."""
    # Without the slice, so that every slice of a volume finds the same survey in the cache.
    others = (axis for axis in range(-len(plane.axes.grid), 0) if axis != plane.across)
    cuts = tuple((a, plane.position(a)) for a in others if a < -3 or plane.windowed)
    return _survey(array, plane.axes, plane.across, cuts, channel)


def are_whole(values: Values) -> bool:
    return not (np.abs(values - np.round(values)) > 0).any()


@lru_cache(maxsize=256)
def _survey(
    array: Field,
    axes: Axes,
    along: int | None,
    cuts: tuple[tuple[int, int], ...],
    channel: int | None,
) -> Survey:
    slices, values = _glimpse(array, Plane(axes, along, dict(cuts)), channel)
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if math.isnan(low):
        return Survey(0, 1, 1, "heat", slices[0])
    values[np.isnan(values)] = min(low, 0)
    classes = values.shape[-1] > 1 and (low < 0 or _sum_to_one(values[0]))
    marked = (values[..., 1:] > values[..., :1] if classes else values >= 0.5).any(-1)
    counts = np.count_nonzero(marked, axis=(1, 2))
    fullest = int(counts.argmax()) if counts.any() else len(slices) // 2
    step = math.ceil(math.sqrt(values.size / _SORTED_VALUES))
    some = values[:, ::step, ::step]
    kind = _kind(array, values[fullest], whole=are_whole(some) and are_whole(values[fullest]))
    bright = 2 * float(np.quantile(some / 2, 0.9999, method="higher"))
    # What is rare and far brighter than all else is a finding, not an outlier.
    outliers = kind == "heat" and bright / 2 - low / 2 > (high / 2 - low / 2) / 10
    return Survey(low, high, bright if outliers else high, kind, slices[fullest])


def _glimpse(array: Field, plane: Plane, channel: int | None) -> tuple[range, Values]:
    """Evenly spaced slices, and their values."""
    if plane.across is None:
        return range(1), plane.read(array, channel)[None]
    depth = plane.axes.grid[plane.across]
    size = math.prod(plane.axes.grid[-3:]) * (plane.axes.channel_count if channel is None else 1)
    step = 1 if size <= _WHOLE_VALUES else math.ceil(size / _READ_VALUES)
    if size > _VISITED_VALUES:
        step = math.ceil(depth / 3)
    slices = range(min(step, depth) // 2, depth, step)
    with suppress(tk.InvalidInputError):  # They may be scattered over too many chunks.
        return slices, plane.read_slices(array, slices, channel)
    slices = range(depth // 2, depth // 2 + 1)
    return slices, plane.read_slices(array, slices, channel)


def _sum_to_one(values: Values) -> bool:
    """Whether each pixel's channels are one-hot, or the output of a softmax."""
    return np.allclose(values.clip(-2, 2).sum(-1), 1, atol=0.02)


def _kind(array: Field, values: Values, *, whole: bool) -> Kind:
    """Guess from the name and from one slice of rows × columns × channels."""
    if values.shape[-1] > 1:
        if array.named("logit") or values.min() < 0 or _sum_to_one(values):
            return "mask"
        binary = whole and np.isin(values, (0, 1, 255)).all()
        return "regions" if binary and not array.named(*HEAT_WORDS) else "heat"
    if not whole or array.named(*HEAT_WORDS):
        return "heat"
    if array.node.labels or array.named(*MASK_WORDS) or len(np.unique(values)) <= _FEW_LABELS:
        return "mask"
    # Labels come in patches, whereas a quantity changes from one pixel to the next.
    changes = np.count_nonzero(values[:, 1:] != values[:, :-1])
    return "heat" if changes > np.count_nonzero(values) / 3 else "mask"
