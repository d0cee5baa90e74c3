"""What a whole volume holds, so that its scale and its colours are the same in every slice."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np

import tensorkeep as tk
from tensorkeep_dashboard.components.pictures.fields import HEAT_WORDS, MASK_WORDS, Field
from tensorkeep_dashboard.components.pictures.pixels import Values
from tensorkeep_dashboard.components.pictures.plane import Plane

Kind = Literal["mask", "regions", "heat"]

_READ_VALUES = 2**24
_VISITED_VALUES = 2**26
_FEW_LABELS = 20


@dataclass(frozen=True)
class Survey:
    """Of a volume with over 16 million values, evenly spaced slices stand for the whole.

    Attributes:
        bright: `high` without the brightest thousandth, which would dim the rest of a scan.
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
    file = array.file.path.stat()
    cuts = [plane.position(a) for a in range(-len(plane.axes.grid), 0) if a != plane.across]
    version = (array.file.path, file.st_mtime_ns, file.st_size, array.node.path, array.place)
    key = (*version, array.name, plane.axes, plane.across, *cuts, channel)
    return _survey(_Request(key, array, replace(plane, side=Plane.side), channel))


def are_whole(values: Values) -> bool:
    return not (np.abs(values - np.round(values)) > 0).any()


@dataclass(frozen=True)
class _Request:
    """A cache key that carries what to read, but is compared by `key` alone."""

    key: tuple[object, ...]
    array: Field = field(compare=False)
    plane: Plane = field(compare=False)
    channel: int | None = field(compare=False)


@lru_cache(maxsize=256)
def _survey(request: _Request) -> Survey:
    slices, values = _glimpse(request.array, request.plane, request.channel)
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if math.isnan(low):
        return Survey(0, 1, 1, "heat", slices[0])
    # Every second pixel is enough to tell where a mask is, and what kind.
    step = 2 if values.size > 2**22 else 1
    some = np.nan_to_num(values[:, ::step, ::step], nan=min(low, 0))
    classes = some.shape[-1] > 1 and (low < 0 or np.allclose(some[0].sum(-1), 1, atol=0.02))
    marked = some.argmax(-1) > 0 if classes else (some >= 0.5).any(-1)
    counts = marked.sum((1, 2))
    fullest = int(counts.argmax()) if counts.any() else len(slices) // 2
    kind = _kind(request.array, some[fullest], whole=are_whole(some))
    bright = 2 * float(np.quantile(some / 2, 0.999, method="higher"))
    # What is rare and far brighter than all else is a finding, not an outlier.
    outliers = kind == "heat" and bright / 2 - low / 2 > (high / 2 - low / 2) / 10
    return Survey(low, high, bright if outliers else high, kind, slices[fullest])


def _glimpse(array: Field, plane: Plane, channel: int | None) -> tuple[range, Values]:
    """Evenly spaced slices, and their values."""
    if plane.across is None:
        return range(1), plane.read(array, channel)[None]
    depth = plane.axes.grid[plane.across]
    size = math.prod(plane.axes.grid[-3:]) * (plane.axes.channel_count if channel is None else 1)
    step = math.ceil(size / _READ_VALUES if size <= _VISITED_VALUES else depth / 3)
    slices = range(min(step, depth) // 2, depth, step)
    with suppress(tk.InvalidInputError):  # They may be scattered over too many chunks.
        return slices, plane.read_slices(array, slices, channel)
    slices = range(depth // 2, depth // 2 + 1)
    return slices, plane.read_slices(array, slices, channel)


def _kind(array: Field, values: Values, *, whole: bool) -> Kind:
    """Guess from the name and from one slice of rows × columns × channels."""
    if values.shape[-1] > 1:
        if array.named("logit") or np.allclose(values.sum(-1), 1, atol=0.02):
            return "mask"
        binary = whole and np.isin(values, (0, 1, 255)).all()
        return "regions" if binary and not array.named(*HEAT_WORDS) else "heat"
    if not whole or array.named(*HEAT_WORDS):
        return "heat"
    if array.node.labels or array.named(*MASK_WORDS) or len(np.unique(values)) <= _FEW_LABELS:
        return "mask"
    # Labels come in patches, whereas a quantity changes from one pixel to the next.
    changes = np.count_nonzero(np.diff(values, axis=1))
    return "heat" if changes > np.count_nonzero(values) / 3 else "mask"
