"""The ticked runs' charts, overlaid, and where their configs differ."""

from collections.abc import Sequence

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import metrics, records
from tensorkeep_dashboard.components.display import note, section, show, table
from tensorkeep_dashboard.components.markup import concat, mono, tag

_COMPARED = len(theme.PALETTE)


def render(registry: tk.Registry, ticked: Sequence[tk.RunInfo], shown: Sequence[str]) -> None:
    runs = list(zip(ticked, records.labels(ticked), theme.PALETTE, strict=False))
    names = [concat(tag("span.swatch", style=f"background:{c}"), label) for _, label, c in runs]
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        heading = st.container(gap="xsmall")
        settings = metrics.controls(time="Seconds")
    with heading:
        first = f"The first {_COMPARED} are shown. " if len(ticked) > _COMPARED else None
        section("Comparison", concat(first, metrics.zoom_note(settings)))
        show(tag("div.facts", *(tag("span", name) for name in names)))
    both = {name for run, _, _ in runs for name in run.metrics.keys() & run.results.keys()}
    shown = [*shown, *(metrics.recorded(name) for name in shown if name in both)]
    grid = st.grid(min(len(shown), 3) or 1, min_column_width=360, border=True)
    for metric in shown:
        lines, lacking = [], []
        for run, label, colour in runs:
            if len(series := metrics.series_of(registry, run, metric)):
                x = series.times - run.created.timestamp() if settings.time else series.steps
                lines += metrics.curve(label, x, series.values, settings, colour)[-1:]
            else:
                lacking.append(label)
        with grid.container(gap="xsmall"):
            if lines:
                metrics.chart(metric, lines, settings)
            else:
                section(metric)
            if lacking:
                note(f"Not in {', '.join(lacking)}.")
    if len(runs) > 1:
        rows = records.differences([run.config for run, _, _ in runs])
        section("Config differences", None if rows else "These runs have the same config.")
        if rows:
            cells = ([key, *map(mono, values)] for key, *values in rows)
            table(["Key", *names], cells, wrap=range(1, len(names) + 1), height=480)
