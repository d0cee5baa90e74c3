"""A chart for each of a run's metrics, with its statistics."""

from dataclasses import replace

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import charts, metrics, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, show
from tensorkeep_dashboard.components.markup import concat, facts, tag
from tensorkeep_dashboard.views.run.history import History

_CHARTS = 9
_ABANDONED_LINES = 12
_MAX_STEP = 2**53 - 1
_KEY = (("▲", theme.GOOD, "checkpoint"), ("◆", theme.BAD, "NaN or infinite"))


def render(history: History) -> None:
    names = history.names()
    if not names:
        callout("This run has logged no metrics. Each run.log(…) shows here within seconds.")
        return
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        settings, last = metrics.controls(), _window()
        text = url.search("Find a metric", live=True, width=170) if len(names) > 3 else ""
        abandoned = len(history.attempts) > 1 and url.toggle("Abandoned points", "abandoned")
    names = [name for name in names if text.casefold() in name.casefold()]
    if not names:
        callout(f"No metric has {words.quoted(text)} in its name.")
        return
    shown, pager = url.page("charts", len(names), _CHARTS)
    grid = st.grid(2 if len(names) == 4 else min(len(names), 3), min_column_width=340, border=True)
    for number, name in enumerate(names[shown]):
        with grid.container(gap="xsmall"), guarded():
            series = history.series(name)
            colour = theme.PALETTE[number % len(theme.PALETTE)]
            lines = metrics.curve(name, _xs(series, settings), series.values, settings, colour)
            old = history.abandoned(name, series) if abandoned else []
            plain = replace(settings, smoothing=0)
            for attempt, part in old[-_ABANDONED_LINES:]:
                label = f"abandoned, attempt {attempt}"
                lines += metrics.curve(label, _xs(part, settings), part.values, plain, theme.MUTED)
            markers = history.markers(name, series, time=settings.time)
            metrics.chart(name, lines, settings, dates=settings.time, markers=markers)
            _statistics(series, last)
            if len(old) > _ABANDONED_LINES:
                note(f"The last {_ABANDONED_LINES} of {len(old):,} abandoned lines. CSV has all.")
    legend = (concat(tag("span", mark, style=f"color:{c}"), f" {m}\u2003") for mark, c, m in _KEY)
    note(pager, "\u2003" if pager else None, *legend, metrics.zoom_note(settings))


def _window() -> int | None:
    """Draw the box for the number of steps that the statistics cover. Empty means all."""
    last = url.integer("last", 0, _MAX_STEP) or None
    st.number_input(
        "Statistics of the last",
        1,
        _MAX_STEP,
        value=None,
        step=100,
        placeholder="all steps",
        width=190,
        **url.bind("last", last),
    )
    return last


def _xs(series: tk.Series, settings: metrics.Settings) -> charts.Positions:
    return series.times * 1000 if settings.time else series.steps


def _statistics(series: tk.Series, last: int | None) -> None:
    if not len(series):
        return
    summary = (series[series.steps > int(series.steps[-1]) - last] if last else series).summary()
    values = {"last": summary.last, "mean": summary.mean, "population std": summary.std}
    figures = words.numbers(values | {"min": summary.min, "max": summary.max})
    apart = f"{summary.nonfinite:,}" if summary.nonfinite else None
    show(facts(figures | {"NaN or ∞": apart}, stacked=True))
