"""A metric's chart, for one run or several, and the controls that all such charts share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import charts, url
from tensorkeep_dashboard.components.charts import Line, Marker, Positions, Values
from tensorkeep_dashboard.components.display import section
from tensorkeep_dashboard.components.markup import Html, concat, link


@dataclass(frozen=True)
class Settings:
    """How all the charts on a page are drawn. `start` and `end` are the range zoomed into."""

    smoothing: float
    log: bool
    time: bool
    start: float | None
    end: float | None


def series_of(
    registry: tk.Registry,
    run: tk.RunInfo,
    metric: str,
    saved: Sequence[tk.Checkpoint] | None = None,
) -> tk.Series:
    """What a metric's chart shows: the logged points, or else the results on the checkpoints.

    It is empty if the run has neither. `saved` spares looking up the run's checkpoints again.
    """
    if metric in run.metrics:
        return registry.series(run, metric)
    saved = registry.checkpoints(run) if saved is None else saved
    # Of two checkpoints at one step the later one counts, as of two logged points.
    latest = {each.step: each for each in saved if metric in each.metrics}
    scored = [latest[step] for step in sorted(latest)]
    return tk.Series(
        np.array([each.step for each in scored], np.int64),
        np.array([each.metrics[metric] for each in scored], np.float64),
        np.array([each.created.timestamp() for each in scored], np.float64),
    )


def controls(*, time: str = "Time") -> Settings:
    """Draw the charts' controls, inside a horizontal container. `time` labels the time axis."""
    # A zoom in steps means nothing in time, so changing the axis drops it.
    zoomless = [name for name in st.query_params if name not in ("from", "to")]
    axis = url.switch("X axis", "x", {"step": "Step", "time": time}, keep=zoomless)
    scale = url.switch("Y axis", "y", {"linear": "Linear", "log": "Log"})
    smoothing = url.fraction("Smoothing", "smoothing", 0, high=0.99, width=170)
    return Settings(smoothing, scale == "log", axis == "time", url.number("from"), url.number("to"))


def zoom_note(settings: Settings) -> Html:
    if settings.start is None and settings.end is None:
        return concat("Drag across a chart to zoom in.")
    return concat("Zoomed in. ", link(url.here(**{"from": None, "to": None}), "Reset the zoom"))


def smoothed(values: Values, weight: float) -> Values:
    """A debiased exponential moving average. NaN and infinities stay in place and are skipped."""
    known = np.isfinite(values)
    result = values.copy()
    result[known] = pd.Series(values[known]).ewm(alpha=1 - weight).mean().to_numpy()
    return result


def curve(name: str, x: Positions, y: Values, settings: Settings, colour: str) -> list[Line]:
    """A metric's lines within the zoom. If it is smoothed, the raw values are a faint line too.

    The whole series is smoothed before it is cut, so that zooming does not change the values.
    """
    inside = np.flatnonzero(
        (x >= (-math.inf if settings.start is None else settings.start))
        & (x <= (math.inf if settings.end is None else settings.end))
    )
    # One point beyond each end, so that the line runs to the chart's edges.
    part = slice(max(inside[0] - 1, 0), inside[-1] + 2) if len(inside) else slice(0)
    layers = [(name, y, False)]
    # A few points have no noise to remove: an average would only lag behind them.
    if settings.smoothing and len(y) >= charts.SPARSE:
        layers = [(f"{name} (raw)", y, True), (name, smoothed(y, settings.smoothing), False)]
    lines = []
    for label, values, faint in layers:
        kept = charts.thin(values[part])
        lines.append(Line(label, x[part][kept], values[part][kept], colour, faint))
    return lines


def chart(
    metric: str,
    lines: Sequence[Line],
    settings: Settings,
    *,
    dates: bool = False,
    markers: Sequence[Marker] = (),
) -> None:
    """Draw a chart under its heading. Dragging to zoom needs it in a container of its own."""
    low, high = charts.extent(lines)
    high = max([high, *(marker.x for marker in markers)])
    low = low if settings.start is None else settings.start
    high = max(high if settings.end is None else settings.end, low + 1)
    section(metric, charts.zoom_handle((low, high)))
    charts.lines(
        lines,
        key=f"chart-{metric}",
        span=(low, high),
        log=settings.log,
        time=dates,
        markers=markers,
    )


def lower_is_better(metric: str) -> bool:
    """Guess from a metric's name whether it is one to minimize."""
    words = ("loss", "err", "mse", "mae", "nll", "perplexity", "ppl", "wer", "cer", "fid", "dist")
    parts = "".join(c if c.isalpha() else " " for c in metric.lower()).split()
    return any(part.startswith(words) or part.endswith(("loss", "mse", "error")) for part in parts)
