"""The Run view: live charts with running statistics, then checkpoints, config and environment."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import charts, metrics, records, url, words
from tensorkeep_dashboard.components.display import (
    callout,
    guarded,
    note,
    section,
    show,
    table,
    title,
)
from tensorkeep_dashboard.components.markup import concat, facts, link, mono, muted, tag
from tensorkeep_dashboard.context import Context

_REFRESH_SECONDS = 1.5
_CHARTS = 9
_CHECKPOINTS = 50
_CHECKPOINT_METRICS = 5
_CONFIG_KEYS = 2000
_VIEW_SETTINGS = ("x", "y", "smoothing", "last")


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry, ref = context.registry, records.current_run(runs)
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        url.picker("Run", "run", [run.ref for run in runs], _VIEW_SETTINGS, width=300)
        download = st.container(width="content")
    run = registry.run(ref)
    saved, attempts = registry.checkpoints(run), registry.attempts(run)
    with heading:
        title(
            concat(muted(f"{run.project} / "), run.name),
            records.status(run),
            note=_about(run, attempts),
        )
    content = partial(history_csv, registry, run)
    download.download_button(
        "CSV", content, "metrics.csv", "text/csv", on_click="ignore", icon=":material/download:"
    )

    with st.container(), guarded():
        _metrics(registry, run, saved, attempts)
    left, right = st.columns([1.5, 1], gap="medium")
    with left:
        with guarded():
            _checkpoints(registry, run)
        with guarded():
            _attachments(registry, run)
        _attempts(attempts)
    with right:
        _key_table("Config", run.config)
        if attempts:
            _key_table("Environment", attempts[-1].environment)

    def state(run: tk.RunInfo, saved: list[tk.Checkpoint]) -> str:
        # As text, so that a NaN equals itself. A record's own repr leaves too much out.
        return repr((run.status, run.updated, [vars(each) for each in saved]))

    records.redraw_on_change(
        lambda: state(registry.run(ref), registry.checkpoints(ref)),
        state(run, saved),
        seconds=_REFRESH_SECONDS,
    )


def history_csv(registry: tk.Registry, run: tk.RunInfo) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["metric", "step", "value", "time"])
    for metric in sorted(run.metrics):
        series = registry.series(run, metric)
        # A spreadsheet would evaluate a name that starts like a formula.
        name = f"'{metric}" if metric.lstrip().startswith(("=", "+", "-", "@")) else metric
        times = np.datetime_as_string(
            (series.times * 1000).astype("datetime64[ms]"), timezone="UTC"
        )
        writer.writerows(zip(repeat(name), series.steps.tolist(), series.values.tolist(), times))
    return text.getvalue()


def _about(run: tk.RunInfo, attempts: Sequence[tk.Attempt]) -> object:
    return facts(
        {
            "step": words.step(run.last_step),
            "checkpoints": f"{run.checkpoints:,} ({tk.format_size(run.size)})",
            "started": words.moment(run.created),
            "updated": words.ago(run.updated),
            "resumes": len(attempts) - 1 if attempts[1:] else None,
        }
    )


def _metrics(
    registry: tk.Registry, run: tk.RunInfo, saved: list[tk.Checkpoint], attempts: list[tk.Attempt]
) -> None:
    recorded = Counter(name for checkpoint in saved for name in checkpoint.metrics)
    names = sorted({*run.metrics, *(name for name, count in recorded.items() if count > 1)})
    if not names:
        callout("This run has logged no metrics. Each run.log(…) shows here within seconds.")
        return
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        settings = metrics.controls()
        last = url.integer("last", 0, 2**53) or None
        window = url.bind("last", last)
        st.number_input(
            "Statistics of the last",
            1,
            2**53 - 1,
            step=100,
            placeholder="all steps",
            width=190,
            **window,
        )
        text = url.search("Find a metric", live=True, width=170) if len(names) > 3 else ""
        abandoned = attempts[1:] and url.toggle("Abandoned points", "abandoned")
    names = [name for name in names if text.casefold() in name.casefold()]
    names.sort(key=lambda name: (name not in run.metrics, "loss" not in name))
    shown, pager = url.page("charts", len(names), _CHARTS)

    def place(step: int, seconds: float) -> float:
        return seconds * 1000 if settings.time else step

    markers = [charts.Marker(place(c.step, c.created.timestamp())) for c in saved] + [
        charts.Marker(place(attempt.restored_step, attempt.started.timestamp()), "resumed")
        for attempt in attempts[1:]
        if attempt.restored_step is not None
    ]
    grid = st.grid(
        2 if len(names) == 4 else min(len(names), 3) or 1, min_column_width=340, border=True
    )
    for number, name in enumerate(names[shown]):
        with grid.container(gap="xsmall"), guarded():
            logged = name in run.metrics
            series = registry.series(run, name) if logged else _recorded(saved, name)
            colour = theme.PALETTE[number % len(theme.PALETTE)]
            lines = metrics.curve(name, _xs(series, settings), series.values, settings, colour)
            if abandoned and logged and len(old := _abandoned(registry, run, name, series)):
                old = old[np.argsort(_xs(old, settings), kind="stable")]
                plain = replace(settings, smoothing=0)
                lines += metrics.curve(
                    "abandoned", _xs(old, settings), old.values, plain, theme.MUTED
                )
            metrics.chart(name, lines, settings, dates=settings.time, markers=markers)
            _statistics(series, last)
    key = (("▲", theme.GOOD, "checkpoint"), ("◆", theme.BAD, "NaN or infinite"))
    legend = (concat(tag("span", mark, style=f"color:{c}"), f" {m}\u2003") for mark, c, m in key)
    note(pager, *legend, metrics.zoom_note(settings))


def _xs(series: tk.Series, settings: metrics.Settings) -> charts.Positions:
    return series.times * 1000 if settings.time else series.steps


def _abandoned(registry: tk.Registry, run: tk.RunInfo, name: str, line: tk.Series) -> tk.Series:
    """A metric's abandoned points, except those that `line` has too at the same step.

    Such twins arise when a value is both logged and saved.
    """
    old = registry.series(run, name, abandoned=True)
    if not len(line):
        return old
    twin = line[np.searchsorted(line.steps, old.steps).clip(max=len(line) - 1)]
    return old[(twin.steps != old.steps) | (twin.values != old.values)]


def _recorded(saved: list[tk.Checkpoint], name: str) -> tk.Series:
    """The series of a metric that the run never logged, from the checkpoints that have it."""
    scored = sorted((c for c in saved if name in c.metrics), key=lambda c: c.step)
    return tk.Series(
        np.array([c.step for c in scored]),
        np.array([c.metrics[name] for c in scored]),
        np.array([c.created.timestamp() for c in scored]),
    )


def _statistics(series: tk.Series, last: int | None) -> None:
    if not len(series):
        return
    summary = (series[series.steps > int(series.steps[-1]) - last] if last else series).summary()
    names = ("last", "mean", "std", "min", "max")
    figures = {name: words.number(getattr(summary, name)) for name in names}
    apart = f"{summary.nonfinite:,}" if summary.nonfinite else None
    show(facts(figures | {"NaN or ∞": apart}, stacked=True))


def _checkpoints(registry: tk.Registry, run: tk.RunInfo) -> None:
    policies = registry.policies(run)
    keep = policies.get(run.ref) or policies.get(f"{run.project}/")
    edit = link(
        url.to("storage", tab="policy", target=run.ref), records.rules(keep) if keep else "none"
    )
    section("Checkpoints", concat("Policy: ", edit))
    if not run.checkpoints:
        note("None yet.")
        return
    plan = registry.explain(run)
    for warning in plan.warnings:
        callout(warning, "warn")
    due = [tk.Decision(d.checkpoint, ("due for removal",)) for d in plan.removed]
    decisions = sorted(plan.kept + due, key=lambda d: d.checkpoint.created, reverse=True)
    names = [*dict.fromkeys(name for d in decisions for name in d.checkpoint.metrics)]
    names = names[:_CHECKPOINT_METRICS]
    shown, pager = url.page("checkpoints", len(decisions), _CHECKPOINTS)
    rows = (
        [
            concat(
                records.checkpoint_link(saved), " ", records.flags(replace(saved, pinned=False))
            ),
            *(words.number(saved.metrics.get(name)) for name in names),
            tk.format_size(saved.size),
            records.reasons(why),
        ]
        for saved, why in ((d.checkpoint, d.reasons) for d in decisions[shown])
    )
    header = ["Checkpoint", *names, "Size", "Why it is kept"]
    table(header, rows, right=range(1, len(names) + 2), wrap=[len(header) - 1], height=420)
    if pager:
        note(pager)


def _attachments(registry: tk.Registry, run: tk.RunInfo) -> None:
    if attached := registry.attachments(run)[::-1]:
        section("Attachments")
        rows = (
            [
                link(url.to("samples", file=f"attached/{a.id}"), a.name) if a.samples else a.name,
                words.step(a.step),
                tk.format_size(a.size),
            ]
            for a in attached
        )
        table(["File", "Step", "Size"], rows, right=[1, 2], height=260)


def _attempts(attempts: list[tk.Attempt]) -> None:
    if len(attempts) < 2:
        return
    section("Resumes")
    rows = []
    for before, attempt in pairwise(attempts):
        changes = records.differences([before.config, attempt.config])
        changed = "\n".join(f"{key}: {old} → {new}" for key, old, new in changes)
        rows.append(
            [
                words.moment(attempt.started),
                words.step(attempt.restored_step),
                mono(changed) if changed else muted("none"),
            ]
        )
    table(["Time", "From step", "Config changes"], rows, wrap=[2], height=260)


def _key_table(heading: str, values: dict[Any, Any]) -> None:
    pairs = list(tk.flatten_config(values).items())
    cut = f"The first {_CONFIG_KEYS:,} keys" if len(pairs) > _CONFIG_KEYS else None
    section(heading, cut if pairs else "None was given.")
    if pairs:
        rows = ([key, mono(words.clipped(value))] for key, value in pairs[:_CONFIG_KEYS])
        table(["Key", "Value"], rows, wrap=[0, 1], height=420)
