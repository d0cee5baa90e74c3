"""The Runs view: find runs, and compare the ticked ones."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import metrics, records, url, words
from tensorkeep_dashboard.components.display import (
    callout,
    guarded,
    note,
    section,
    show,
    table,
    title,
)
from tensorkeep_dashboard.components.markup import Html, chip, concat, link, mono, muted, tag
from tensorkeep_dashboard.context import Context

_PAGE = 50
_DEFAULT_METRICS = 3
_COMPARED = len(theme.PALETTE)
_COLUMNS: dict[str, Callable[[tk.RunInfo], Any]] = {
    "Run": lambda run: run.ref,
    "Status": lambda run: run.status,
    "Step": lambda run: -math.inf if run.last_step is None else run.last_step,
    "Checkpoints": lambda run: run.checkpoints,
    "Size": lambda run: run.size,
    "Updated": lambda run: run.updated,
}


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    running = sum(run.status == "running" for run in runs)
    projects = sorted({run.project for run in runs})
    total = f"{words.counted(len(runs), 'run')} in {words.counted(len(projects), 'project')}"
    live = chip(f"{running:,} running", "accent") if running else None
    title("Runs", live, muted(f"{total}. Tick runs to compare them."))

    with st.container(horizontal=True):
        found = _filtered(runs, projects)
        shown_metrics = _choose_metrics(runs)
    by_ref = {run.ref: run for run in runs}
    ticked = [by_ref[ref] for ref in st.query_params.get_all("compare") if ref in by_ref]
    with st.container(), guarded():
        if where := url.get("config").strip():
            matching = {run.ref for run in context.registry.runs(where=where)}
            found = [run for run in found if run.ref in matching]
        _table(_sorted(found, shown_metrics), shown_metrics, ticked)
    if ticked:
        _compare(context, ticked, shown_metrics)
    records.redraw_on_change(lambda: _progress(context.runs()), _progress(runs), seconds=5)


def _progress(runs: Sequence[tk.RunInfo]) -> list[tuple[object, ...]]:
    """The parts of the runs whose change calls for drawing the page again."""
    return [(run.status, run.updated, run.checkpoints) for run in runs]


def _filtered(runs: list[tk.RunInfo], projects: list[str]) -> list[tk.RunInfo]:
    text = url.search("Search", placeholder="Name", live=True, width=200).casefold()
    project = url.select(
        "Project", "project", ["", *projects], text=lambda p: p or "All", width=160
    )
    status = url.select(
        "Status", "status", ["", *records.STATUSES], text=lambda s: s or "All", width=130
    )
    example = "lr<0.01 tags.stage=draft"
    st.text_input("Filter", placeholder=example, width=240, **url.bind("config", url.get("config")))
    return [
        run
        for run in runs
        if all(word in run.ref.casefold() for word in text.split())
        and project in ("", run.project)
        and status in ("", run.status)
    ]


def _choose_metrics(runs: list[tk.RunInfo]) -> list[str]:
    """The metrics in the URL; by default the commonest, preferring validation and losses."""
    uses = Counter(metric for run in runs for metric in run.metrics)
    bonuses = {"val": 3, "test": 3, "loss": 2, "acc": 1}

    def interest(metric: str) -> tuple[int, int]:
        return uses[metric], sum(n for word, n in bonuses.items() if word in metric.lower())

    ranked = sorted(sorted(uses), key=interest, reverse=True)
    chosen = [metric for metric in st.query_params.get_all("metric") if metric in uses]
    chosen = chosen or ranked[:_DEFAULT_METRICS]
    st.multiselect("Metrics", sorted(uses), **url.bind("metric", chosen))
    return chosen


def _best(run: tk.RunInfo, metric: str) -> float | None:
    return (run.lowest if metrics.lower_is_better(metric) else run.highest).get(metric)


def _sorted(runs: list[tk.RunInfo], shown_metrics: list[str]) -> list[tk.RunInfo]:
    column, descending = url.get("sort"), url.get("order") == "down"
    if column in _COLUMNS:
        return sorted(runs, key=_COLUMNS[column], reverse=descending)
    kind, _, metric = column.partition(":")
    if metric not in shown_metrics:
        return runs

    def rank(run: tk.RunInfo) -> tuple[bool, float]:
        value = _best(run, metric) if kind == "best" else run.metrics.get(metric)
        if value is None or math.isnan(value):
            return True, 0
        return False, -value if descending else value

    return sorted(runs, key=rank)


def _heading(text: object, column: str) -> Html:
    """A column's heading, as a link that sorts by the column or reverses the order."""
    order = url.get("order", "up") if url.get("sort") == column else None
    address = url.here(sort=column, order="down" if order == "up" else "up", page=None)
    return link(address, text, {"up": " ↑", "down": " ↓"}.get(order or ""))


def _table(runs: list[tk.RunInfo], shown_metrics: list[str], ticked: list[tk.RunInfo]) -> None:
    if not runs:
        callout(concat("No run matches. ", link("./", "Clear the filters")))
        return
    fixed = [_heading(column, column) for column in _COLUMNS]
    middle = []
    for metric in shown_metrics:
        extreme = "min" if metrics.lower_is_better(metric) else "max"
        middle += [_heading(metric, f"last:{metric}"), _heading(muted(extreme), f"best:{metric}")]
    header = ["", *fixed[:3], *middle, *fixed[3:]]
    shown, pager = url.page("page", len(runs), _PAGE)
    refs = {run.ref for run in ticked}
    rows = (_row(run, shown_metrics, run.ref in refs) for run in runs[shown])
    table(header, rows, right=range(3, len(header)), height=300 if ticked else None)
    if pager:
        note(pager)


def _row(run: tk.RunInfo, shown_metrics: list[str], ticked: bool) -> list[object]:
    tick = link(
        url.here(),
        style="check",
        role="checkbox",
        aria_checked=str(ticked).lower(),
        aria_label=f"Compare {run.ref}",
        data_toggle="compare",
        data_value=run.ref,
    )
    values: list[object] = []
    for metric in shown_metrics:
        values += [words.number(run.metrics.get(metric)), muted(words.number(_best(run, metric)))]
    return [
        tick,
        records.run_link(run.project, run.name),
        records.status(run),
        words.step(run.last_step),
        *values,
        f"{run.checkpoints:,}",
        tk.format_size(run.size),
        records.when(run.updated),
    ]


def _compare(context: Context, ticked: list[tk.RunInfo], shown_metrics: list[str]) -> None:
    runs = list(zip(ticked, theme.PALETTE, strict=False))
    names = [concat(tag("span.swatch", style=f"background:{c}"), run.name) for run, c in runs]
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        heading = st.container(gap="xsmall")
        settings = metrics.controls(time="Seconds")
    with heading:
        clear = link(url.here(compare=None), "Untick all")
        first = f"The first {_COMPARED} are shown. " if len(ticked) > _COMPARED else None
        section("Comparison", concat(first, metrics.zoom_note(settings), "\u2003", clear))
        show(tag("div.facts", *(tag("span", name) for name in names)))
    grid = st.grid(3, min_column_width=360, border=True)
    for metric in shown_metrics:
        lines = []
        for run, colour in runs:
            if metric in run.metrics:
                series = context.registry.series(run.ref, metric)
                x = series.times - run.created.timestamp() if settings.time else series.steps
                lines += metrics.curve(run.name, x, series.values, settings, colour)[-1:]
        if lines:
            with grid.container(gap="xsmall"):
                metrics.chart(metric, lines, settings)
    if len(runs) > 1:
        rows = records.differences([run.config for run, _ in runs])
        section("Config differences", None if rows else "These runs have the same config.")
        if rows:
            cells = ([key, *map(mono, values)] for key, *values in rows)
            table(["Key", *names], cells, wrap=range(1, len(names) + 1), height=480)
