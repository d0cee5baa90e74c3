"""How config values relate to a metric: parallel coordinates, and a scatter plot for each key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, note, section
from tensorkeep_dashboard.components.markup import concat, tag
from tensorkeep_dashboard.views.runs.columns import Columns, Metric, direction_links

_DRAWN = 1000
_LOG_SPREAD = 30
_MISSING = "not set"
_SHADES = (theme.MUTED, theme.PALETTE[0], theme.WARN)
"""From the worst to the best."""
_PLATE = {
    "color": "#fff",
    "textBorderWidth": 0,
    "backgroundColor": "#565d75",
    "padding": [2, 4],
    "borderRadius": 3,
}
"""Keeps an axis's labels legible over the lines."""


@dataclass(frozen=True)
class Axis:
    """With `categories`, the positions count into those. Without, one may be missing."""

    name: str
    positions: Sequence[float | None]
    categories: list[str] | None = None

    def option(self) -> dict[str, Any]:
        if self.categories is not None:
            return {"type": "category", "data": self.categories}
        known = [at for at in self.positions if at is not None]
        low, high = min(known), max(known)
        return {"type": "log" if high > _LOG_SPREAD * low > 0 else "value", "scale": True}

    def text(self, index: int) -> str:
        at = self.positions[index]
        return self.categories[int(at or 0)] if self.categories else words.number(at)


def axis_of(key: str, configs: Sequence[dict[str, Any]]) -> Axis:
    """A scale if the key's values are all numbers, and not just a few; else categories."""
    values = [records.comparable(config[key]) if key in config else _MISSING for config in configs]
    numbers = sorted({value for value in values if not isinstance(value, str)})
    texts = sorted({value for value in values if isinstance(value, str)})
    if texts in ([], [_MISSING]) and len(numbers) > 4:
        return Axis(key, [None if isinstance(value, str) else float(value) for value in values])
    places = {value: place for place, value in enumerate([*numbers, *texts])}
    names = [words.clipped(f"{v:.4g}" if isinstance(v, float) else v, 24) for v in places]
    # ECharts would draw two categories of one name in one place.
    names = [name + "\u200b" * names[:i].count(name) for i, name in enumerate(names)]
    return Axis(key, [places[value] for value in values], names)


def render(runs: Sequence[tk.RunInfo], columns: Columns) -> None:
    if not (columns.metrics and columns.keys):
        callout("Choose a metric and the config keys to hold against it.")
        return
    by_name = {metric.name: metric for metric in columns.metrics}
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        name = url.select("Against", "against", [*by_name], width=260, label_visibility="collapsed")
    metric = by_name[name]
    pairs = ((run, metric.value(run, metric.direction)) for run in runs)
    scored = [(run, value) for run, value in pairs if value is not None and math.isfinite(value)]
    title = f"{metric.name} ({metric.direction or 'last'})"
    with heading:
        section(title, concat("Judge runs by their ", direction_links(metric)))
    _say_who(metric, scored, len(runs))
    if not scored:
        return
    if metric.direction:
        scored.sort(key=lambda pair: pair[1], reverse=metric.direction == "max")
    drawn = _spread(scored)[::-1]  # The best last, so that it lies on top.
    configs = [tk.flatten_config(run.config) for run, _ in drawn]
    axes = [axis_of(key, configs) for key in columns.keys]
    score = Axis(title, [value for _, value in drawn])
    labels = records.labels([run for run, _ in drawn])
    _parallel([*axes, score], labels, metric)
    grid = st.grid(min(len(axes), 3), min_column_width=320, border=True)
    for axis in axes:
        with grid.container(gap="xsmall"):
            lacking = axis.positions.count(None)
            section(axis.name, f"Not set in {words.counted(lacking, 'run')}" if lacking else None)
            _scatter(axis, score, labels, metric)


def _spread(scored: list[tuple[tk.RunInfo, float]]) -> list[tuple[tk.RunInfo, float]]:
    return scored[:: math.ceil(len(scored) / _DRAWN)]


def _say_who(metric: Metric, scored: list[tuple[tk.RunInfo, float]], count: int) -> None:
    parts: list[object] = []
    if scored and metric.direction:
        run, value = (min if metric.direction == "min" else max)(scored[::-1], key=lambda p: p[1])
        winner = records.run_link(run.project, run.name)
        parts += "The best is ", winner, " with ", tag("b", words.number(value))
        parts.append(". The better a run, the more amber its line. ")
    if len(scored) < count:
        parts.append(f"Left out, having no finite value: {count - len(scored):,} of {count:,}. ")
    if len(scored) > _DRAWN:
        parts.append(f"An even sample of {len(_spread(scored)):,} runs is drawn. ")
    note(*parts, "Drag along an axis to pick out runs." if scored else None)


def _colours(score: Axis, dimension: int, metric: Metric) -> dict[str, Any]:
    """By rank, so that one run that diverged does not make all the others look alike."""
    shades = _SHADES if metric.direction else theme.PALETTE[:1] * 2
    bounds = {"min": 0, "max": max(len(score.positions) - 1, 1)}
    return {"show": False, "dimension": dimension, **bounds, "inRange": {"color": shades}}


def _parallel(axes: Sequence[Axis], labels: Sequence[str], metric: Metric) -> None:
    lines = [
        {"name": label, "value": [*(_place(axis, i) for axis in axes), i]}
        for i, label in enumerate(labels)
    ]
    names = {
        "nameTruncate": {"maxWidth": 170},
        "axisLine": {"lineStyle": {"color": theme.MUTED}},
        "axisLabel": _PLATE,
        "z": 10,
    }
    option = {
        "animation": False,
        "parallel": {"z": 10, "left": 60, "right": 90, "top": 40, "bottom": 14},
        "parallelAxis": [
            {"dim": i, "name": axis.name, **axis.option(), **names} for i, axis in enumerate(axes)
        ],
        "visualMap": _colours(axes[-1], len(axes), metric),
        "tooltip": {"confine": True, "formatter": "{b}"},
        "series": {
            "type": "parallel",
            "data": lines,
            "smooth": 0.15,
            "progressive": 0,
            "lineStyle": {"width": 2 if len(lines) < 100 else 1, "opacity": 0.75},
            "emphasis": {"lineStyle": {"width": 4, "opacity": 1}},
        },
    }
    alt = f"{words.counted(len(lines), 'run')} across {', '.join(axis.name for axis in axes)}"
    st.echarts_chart(option, key="parallel", height=340, alt=alt)


def _place(axis: Axis, index: int) -> float | str | None:
    return axis.positions[index] if axis.categories is None else axis.text(index)


def _scatter(axis: Axis, score: Axis, labels: Sequence[str], metric: Metric) -> None:
    points = [
        {
            "name": f"{label}: {score.text(i)} at {axis.text(i)}",
            "value": [axis.positions[i], score.positions[i], i],
        }
        for i, label in enumerate(labels)
    ]
    option = {
        "animation": False,
        "grid": {"left": 8, "right": 18, "top": 14, "bottom": 8},
        "xAxis": axis.option() | {"splitLine": {"show": False}},
        "yAxis": score.option(),
        "visualMap": _colours(score, 2, metric),
        "tooltip": {"confine": True, "formatter": "{b}"},
        "series": {"type": "scatter", "data": points, "symbolSize": 10 if len(points) < 100 else 5},
    }
    alt = f"{score.name} against {axis.name}"
    st.echarts_chart(option, key=f"scatter-{axis.name}", height=230, alt=alt)
