"""A metric's chart, for one run or several, and the controls that all such charts share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pandas as pd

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


def series_of(registry: tk.Registry, run: tk.RunInfo, metric: str) -> tk.Series:
    """What a metric's chart shows: its logged points, else its results. It may be empty."""
    if metric in run.metrics:
        return registry.series(run, metric)
    return results_of(registry, run, registry.checkpoints(run)).get(metric, _series([]))


def results_of(
    registry: tk.Registry, run: tk.RunInfo, saved: Sequence[tk.Checkpoint]
) -> dict[str, tk.Series]:
    """What was recorded on a run's checkpoints. Beside a logged metric, it is named `recorded`.

    `Registry.results` has no NaN, which a chart should mark, so those come from `saved`.
    """
    points: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for name, found in registry.results(run).items():
        points[name] += zip(found.steps, found.values, found.times, strict=True)
    for each in saved:
        for name, value in each.metrics.items():
            if math.isnan(value) and name not in run.metrics:
                points[name].append((each.step, value, each.created.timestamp()))
    return {
        recorded(name) if name in run.metrics else name: _series(found)
        for name, found in points.items()
    }


def recorded(name: str) -> str:
    return f"{name} (recorded)"


def _series(points: Sequence[tuple[int, float, float]]) -> tk.Series:
    columns = np.array(sorted(points, key=itemgetter(0)), "i8, f8, f8")
    return tk.Series(columns["f0"], columns["f1"], columns["f2"])


def controls(*, time: str = "Time (UTC)") -> Settings:
    """Draw the charts' controls, inside a horizontal container. `time` labels the time axis."""
    # A zoom in steps means nothing in time, so changing the axis drops it.
    axis = url.switch("X axis", "x", {"step": "Step", "time": time}, drop=("from", "to"))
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
    started = np.flatnonzero(x >= (-math.inf if settings.start is None else settings.start))
    unended = np.flatnonzero(x <= (math.inf if settings.end is None else settings.end))
    # One point beyond each end, so that the line reaches the edges, even between two points.
    part = (
        slice(max(started[0] - 1, 0), unended[-1] + 2) if len(started) * len(unended) else slice(0)
    )
    layers = [(name, y, False)]
    # A few points have no noise to remove: an average would only lag behind them.
    if settings.smoothing and len(y) >= charts.SPARSE:
        layers = [(f"{name} (raw)", y, True), (name, smoothed(y, settings.smoothing), False)]
    lines = []
    for label, values, faint in layers:
        kept = charts.thin(values[part])
        lines.append(Line(label, x[part][kept], values[part][kept], colour, faint))
    return lines


def axis_note(lines: Sequence[Line]) -> str | None:
    """Where a chart is not all that Log promises, a few words that say how."""
    unshowable = any((line.y[np.isfinite(line.y)] <= 0).any() for line in lines)
    if charts.suits_log(lines):
        return "values ≤ 0 are hidden" if unshowable else None
    return "linear: values ≤ 0" if unshowable else "linear: narrow range"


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
    log = settings.log and charts.suits_log(lines)
    remark = axis_note(lines) if settings.log else None
    section(metric, concat(remark, charts.zoom_handle((low, high))))
    charts.lines(
        lines,
        key=f"chart-{metric}",
        span=(low, high),
        log=log,
        time=dates,
        x_format="%,.1f s" if settings.time else "step %,d",
        markers=markers,
    )
