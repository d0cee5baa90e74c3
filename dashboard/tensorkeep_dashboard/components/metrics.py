"""A metric's chart, for one run or several, and the controls that all such charts share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import streamlit as st

from tensorkeep_dashboard.components import charts, url
from tensorkeep_dashboard.components.charts import Line, Marker, Positions, Values
from tensorkeep_dashboard.components.markup import Html, concat, link, section


@dataclass(frozen=True)
class Style:
    smoothing: float
    log: bool
    time: bool
    start: float | None
    end: float | None


def controls(*, time: str = "Time") -> Style:
    """Call it inside a horizontal container."""
    axis = url.one_of("x", ["step", "time"])
    zoomless = [name for name in st.query_params if name not in ("from", "to")]
    st.segmented_control(
        "X axis",
        ["step", "time"],
        format_func={"step": "Step", "time": time}.__getitem__,
        required=True,
        **url.bind("x", axis, keep=zoomless),
    )
    scale = url.switch("Y axis", "y", {"linear": "Linear", "log": "Log"})
    smoothing = url.fraction("Smoothing", "smoothing", 0, high=0.99, width=170)
    return Style(smoothing, scale == "log", axis == "time", url.number("from"), url.number("to"))


def zoom_note(style: Style) -> Html:
    if style.start is None and style.end is None:
        return concat("Drag across a chart to zoom in.")
    return concat("Zoomed in. ", link(url.here(**{"from": None, "to": None}), "Reset the zoom"))


def smoothed(values: Values, weight: float) -> Values:
    """A debiased exponential moving average. NaN and infinities stay, and do not spread."""
    known = np.isfinite(values)
    result = values.copy()
    result[known] = pd.Series(values[known]).ewm(alpha=1 - weight).mean().to_numpy()
    return result


def curve(name: str, x: Positions, y: Values, style: Style, colour: str) -> list[Line]:
    """The part within the zoom, smoothed before it is cut; the raw values stay faintly behind."""
    inside = np.flatnonzero(
        (x >= (-math.inf if style.start is None else style.start))
        & (x <= (math.inf if style.end is None else style.end))
    )
    # One point beyond each end, so that the line runs to the chart's edges.
    part = slice(max(inside[0] - 1, 0), inside[-1] + 2) if len(inside) else slice(0)
    layers = [(name, y, False)]
    # A few points have no noise to remove: an average would only lag behind them.
    if style.smoothing and len(y) >= charts.SPARSE:
        layers = [(f"{name} (raw)", y, True), (name, smoothed(y, style.smoothing), False)]
    lines = []
    for label, values, faint in layers:
        kept = charts.thin(values[part])
        lines.append(Line(label, x[part][kept], values[part][kept], colour, faint))
    return lines


def chart(
    metric: str,
    lines: Sequence[Line],
    style: Style,
    *,
    dates: bool = False,
    markers: Sequence[Marker] = (),
) -> None:
    """Call it inside a container of its own."""
    low, high = charts.extent(lines)
    high = max([high, *(marker.x for marker in markers)])
    low = low if style.start is None else style.start
    high = max(high if style.end is None else style.end, low + 1)
    section(metric, charts.zoom_handle((low, high)))
    charts.lines(
        lines, key=f"chart-{metric}", span=(low, high), log=style.log, time=dates, markers=markers
    )


def lower_is_better(metric: str) -> bool:
    words = ("loss", "err", "mse", "mae", "nll", "perplexity", "ppl", "wer", "cer", "fid", "dist")
    parts = "".join(c if c.isalpha() else " " for c in metric.lower()).split()
    return any(part.startswith(words) or part.endswith(("loss", "mse", "error")) for part in parts)
