"""Statistics of an array's values, without those that stand for no data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.records import record

_BINS = 48


@record("count", "min", "max", "mean", "std", "nan", "infinite", "partial")
class Statistics:
    """Statistics of a dataset's usable values, from `Inspector.statistics`.

    Attributes:
        count: How many values were usable: finite, and not the `_FillValue`.
        nan: How many were NaN.
        infinite: How many were infinite.
        fill: How many equalled the `_FillValue`.
        min: The least value. Complex numbers count by their magnitude. It is NaN without usable
            values, as are `max`, `mean` and `std`.
        max: The greatest value.
        mean: The mean of the values.
        std: Their standard deviation, as a population.
        histogram: How many values fall in each bin.
        edges: The bounds of the bins, in rising order.
        partial: Whether the dataset was too large, so that evenly spaced blocks stand for the
            whole.
    """

    count: int
    nan: int
    infinite: int
    fill: int
    min: float
    max: float
    mean: float
    std: float
    histogram: tuple[int, ...]
    edges: tuple[float, ...]
    partial: bool


def summarize(values: NDArray[Any], fill: float | None, *, partial: bool) -> Statistics:
    values = values.ravel()
    nan, infinite = np.isnan(values), np.isinf(values)
    usable = ~(nan | infinite)
    filled = usable & (values == fill) if fill is not None else np.zeros(values.shape, bool)
    values = values[usable & ~filled]
    whole = values.dtype.kind in "biu"
    values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    counts = (len(values), int(nan.sum()), int((infinite & ~nan).sum()), int(filled.sum()))
    if not len(values):
        return Statistics(*counts, np.nan, np.nan, np.nan, np.nan, (), (), partial)
    low, high = float(values.min()), float(values.max())
    # Scaled to at most 1, so that neither a square nor the range overflows.
    scale = max(abs(low), abs(high)) or 1.0
    values /= scale
    if whole and high - low < 256 and scale < 2**50:
        edges = np.arange(low - 0.5, high + 1) / scale
    else:
        edges = np.linspace(low / scale, high / scale, _BINS + 1 if high > low else 2)
    return Statistics(
        *counts,
        min=low,
        max=high,
        mean=float(values.mean()) * scale,
        std=float(values.std()) * scale,
        histogram=tuple(np.histogram(values, edges)[0].tolist()),
        edges=tuple((edges * scale).tolist()),
        partial=partial,
    )
