"""Charts. ECharts draws names as plain text, and escapes them in its default tooltips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st
from numpy.typing import NDArray

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import words
from tensorkeep_dashboard.components.markup import Html, tag

POINTS = 1500
SPARSE = 40
"""A line with fewer points than this shows each of them, and is not smoothed."""
_LEFT, _RIGHT = 56, 18

Positions = NDArray[Any]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Line:
    name: str
    x: Positions
    y: Values
    colour: str | None = None
    faint: bool = False


@dataclass(frozen=True)
class Marker:
    """A vertical line if it has a label, else a tick on the axis."""

    x: float
    label: str = ""


def thin(y: Values, points: int = POINTS) -> NDArray[np.int64]:
    """The positions worth drawing: each stretch's extremes, so that a spike stays visible."""
    return tk.Series(np.arange(len(y)), y, y).downsample(points).steps


def extent(lines: Sequence[Line]) -> tuple[float, float]:
    """The range of x that the lines cover, widened if it would be a single value."""
    ends = [float(end(line.x)) for line in lines if len(line.x) for end in (np.min, np.max)]
    low, high = min(ends, default=0), max(ends, default=0)
    return (low, high) if low < high else (low - 1, high + 1)


def suits_log(lines: Sequence[Line]) -> bool:
    """A log axis spans whole decades, which would flatten a narrow range."""
    shown = np.concatenate([line.y[np.isfinite(line.y) & (line.y > 0)] for line in lines])
    return bool(len(shown) and shown.max() / 4 > shown.min())


def zoom_handle(span: tuple[float, float]) -> Html:
    """Lets `assets/scripts/charts.js` turn a drag over the chart beside it into a zoom."""
    return tag("span", data_zoom=f"{span[0]} {span[1]} {_LEFT} {_RIGHT}", hidden="")


def lines(
    drawn: Sequence[Line],
    *,
    key: str,
    height: int = 240,
    span: tuple[float, float] | None = None,
    log: bool = False,
    time: bool = False,
    x_format: str | None = None,
    legend: bool = False,
    markers: Sequence[Marker] = (),
) -> None:
    """Draw a line chart. With `time`, x is in milliseconds, and is shown in UTC.

    `x_format` spells x in the tooltip, in the manner of printf. NaN and infinities leave a gap in
    their line, and a mark at the top of the chart.
    """
    frames = []
    series: list[dict[str, Any]] = []
    gaps: list[float] = []
    for line in drawn:
        kept = thin(line.y, max(400, min(POINTS, 4 * POINTS // len(drawn))))
        x, y = line.x[kept], line.y[kept]
        gaps += x[~np.isfinite(y)].tolist()
        y = np.where(np.isfinite(y) & ((y > 0) | (not log)), y, np.nan)
        frames.append(pd.DataFrame({"x": x, "y": y}))
        series.append(_line_series(line, len(series), sparse=len(kept) < SPARSE))
    sizes = pd.concat(frames)["y"].abs().dropna()
    peak = sizes.max() if len(sizes) else 1
    whole = all((frame["x"] % 1 == 0).all() for frame in frames)
    x_format = "{value} UTC" if time else x_format or ("%,d" if whole else "%.6g")
    low, high = span or extent(drawn)
    ticks = [marker for marker in markers if not marker.label and low <= marker.x <= high]
    series += [
        _edge_series("NaN or infinite", sorted(set(gaps)), 1, theme.BAD, "diamond"),
        _edge_series("Checkpoint", [marker.x for marker in ticks], 0, theme.GOOD, "triangle"),
        _vertical_lines([marker for marker in markers if marker.label], (low + high) / 2),
    ]
    option = {
        "animation": False,
        "useUTC": True,
        "grid": _grid(top=36 if legend else 18),
        "legend": {"show": legend, "top": 0, "data": [line.name for line in drawn]},
        "tooltip": {"trigger": "axis", "confine": True},
        "dataset": [{"source": frame} for frame in frames],
        "xAxis": {
            "type": "time" if time else "value",
            "min": low,
            "max": high,
            "minInterval": 1,
            "splitLine": {"show": False},
            "axisLine": {"onZero": False},
            "axisLabel": {"showMinLabel": False, "showMaxLabel": False, "hideOverlap": True},
            "axisPointer": {"label": {"formatter": x_format}},
        },
        "yAxis": [
            {
                "type": "log" if log else "value",
                "scale": True,
                "splitNumber": 4,
                "axisLabel": {} if 0.001 <= peak < 1e5 or not peak else {"formatter": "%.1e"},
            },
            {"type": "value", "min": 0, "max": 1, "show": False},
        ],
        "series": series,
    }
    about = ", ".join(line.name for line in drawn if not line.faint)
    st.echarts_chart(option, key=key, height=height, alt=f"{about}, from {low:.0f} to {high:.0f}")


def histogram(counts: Sequence[int], edges: Sequence[float], *, height: int) -> None:
    middles = [words.number(a / 2 + b / 2) for a, b in pairwise(edges)]
    option = {
        "animation": False,
        "grid": _grid(top=10),
        "tooltip": {"trigger": "axis", "confine": True},
        "xAxis": {"type": "category", "data": middles},
        "yAxis": {"type": "value", "splitNumber": 2, "axisLabel": {"formatter": "compact"}},
        "series": [
            {
                "type": "bar",
                "name": "values",
                "data": list(counts),
                "barCategoryGap": "12%",
                "barMaxWidth": 60,
                "itemStyle": {"borderRadius": 0},
            }
        ],
    }
    st.echarts_chart(option, height=height, alt=f"Histogram of {sum(counts):,} values")


def _grid(top: int) -> dict[str, Any]:
    return {"left": _LEFT, "right": _RIGHT, "top": top, "bottom": 26, "outerBoundsMode": "none"}


def _line_series(line: Line, index: int, *, sparse: bool) -> dict[str, Any]:
    return {
        "type": "line",
        "name": line.name,
        "datasetIndex": index,
        "encode": {"x": "x", "y": "y"},
        "color": line.colour or theme.PALETTE[index % len(theme.PALETTE)],
        "showSymbol": sparse and not line.faint,
        "symbol": "circle",
        "symbolSize": 5,
        "emphasis": {"disabled": True},
        "lineStyle": {
            "width": 1 if line.faint else 1.8,
            "opacity": 0.28 if line.faint else 1,
        },
    }


def _edge_series(name: str, xs: list[float], y: int, colour: str, symbol: str) -> dict[str, Any]:
    """Marks along the bottom (`y` is 0) or the top (`y` is 1) of the chart."""
    return {
        "type": "scatter",
        "name": name,
        "yAxisIndex": 1,
        "data": [[x, y] for x in xs[:: math.ceil(len(xs) / 500) or 1]],
        "color": colour,
        "symbol": symbol,
        "symbolSize": 9,
        "itemStyle": {"opacity": 1},
        "tooltip": {"show": False},
    }


def _vertical_lines(markers: Sequence[Marker], middle: float) -> dict[str, Any]:
    """Their labels run towards the `middle`, clear of the axis and of the chart's edge."""
    rules = {
        "silent": True,
        "symbol": "none",
        "lineStyle": {"color": theme.WARN},
        "label": {"formatter": "{b}", "color": theme.WARN, "distance": 2, "fontSize": 11},
        "data": [
            {"xAxis": m.x, "name": m.label, "label": {"align": "left" if m.x < middle else "right"}}
            for m in markers
        ],
    }
    return {"type": "line", "yAxisIndex": 1, "data": [], "markLine": rules}
