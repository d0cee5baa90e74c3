"""The table of runs."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, note, table
from tensorkeep_dashboard.components.markup import Html, concat, link, mono, muted, tag
from tensorkeep_dashboard.views.runs import ticks
from tensorkeep_dashboard.views.runs.columns import Columns, Metric, arrow, direction_links

_PAGE = 50
_HEIGHT = 470
_TAGS = 4
_OWN: dict[str, Callable[[tk.RunInfo], Any]] = {
    "Run": lambda run: run.ref,
    "Status": lambda run: run.status,
    "Step": lambda run: run.last_step,
    "Checkpoints": lambda run: run.checkpoints,
    "Size": lambda run: run.size,
    "Updated": lambda run: run.updated,
}


def render(runs: list[tk.RunInfo], columns: Columns) -> None:
    shown, pager = url.page("page", len(runs), _PAGE)
    runs = _sorted(runs, columns)[shown]
    own = [_heading(name, name) for name in _OWN]
    header = [ticks.box_of_all([run.ref for run in runs]), *own[:3]]
    for metric in columns.metrics:
        header += _heading(_wrapped(metric.name), f"last:{metric.name}"), direction_links(metric)
    ends = [key.rpartition(".")[2] for key in columns.keys]
    for key, end in zip(columns.keys, ends, strict=True):
        header.append(
            _heading(_wrapped(end if ends.count(end) == 1 else key, key), f"config:{key}")
        )
    header += own[3:]
    rows = (_row(run, columns) for run in runs)
    table(header, rows, right=range(3, len(header)), height=_HEIGHT)
    undecided = any(metric.direction is None for metric in columns.metrics)
    hint = "Beside each metric's last value is its range, until you click min or max as the best."
    note(pager, hint if undecided else None)


def _wrapped(text: str, title: str | None = None) -> Html:
    return tag("span.column-name", text, title=title)


def _heading(text: object, column: str) -> Html:
    """A column's heading, as a link that sorts by the column or reverses the order."""
    order = url.get("order", "up") if url.get("sort") == column else None
    address = url.here(sort=column, order="down" if order == "up" else "up", page=None)
    return link(address, text, arrow(order))


def _sorted(runs: list[tk.RunInfo], columns: Columns) -> list[tk.RunInfo]:
    """Runs that lack the value come last, in either order."""
    kind, _, name = url.get("sort").partition(":")
    metric = next((metric for metric in columns.metrics if metric.name == name), None)
    if kind in _OWN:
        values = [_OWN[kind](run) for run in runs]
    elif kind == "config":
        values = [_rank(tk.flatten_config(run.config).get(name)) for run in runs]
    elif metric:
        values = [metric.value(run, metric.direction if kind == "best" else None) for run in runs]
    else:
        return runs
    known = [i for i, value in enumerate(values) if value is not None]
    known.sort(key=values.__getitem__, reverse=url.get("order") == "down")
    return [runs[i] for i in known] + [r for r, x in zip(runs, values, strict=True) if x is None]


def _rank(value: object) -> tuple[bool, Any] | None:
    if isinstance(value, int | float):
        return None if isinstance(value, float) and math.isnan(value) else (False, value)
    return None if value is None else (True, str(value))


def _row(run: tk.RunInfo, columns: Columns) -> list[object]:
    config = tk.flatten_config(run.config) if columns.keys else {}
    return [
        ticks.box(run.ref),
        _name(run),
        records.status(run),
        words.step(run.last_step),
        *(cell for metric in columns.metrics for cell in _standing(metric, run)),
        *(_setting(config[key]) if key in config else muted("–") for key in columns.keys),
        f"{run.checkpoints:,}",
        tk.format_size(run.size),
        records.when(run.updated),
    ]


def _name(run: tk.RunInfo) -> Html:
    pairs = [f"{name}={text}" for name, text in run.tags.items()]
    addresses = (url.here(config=tag_filter(*each), page=None) for each in run.tags.items())
    tags = [
        link(address, words.clipped(pair, 40), style="chip", title=pair)
        for pair, address in zip(pairs[:_TAGS], addresses, strict=False)
    ]
    if rest := pairs[_TAGS:]:
        tags.append(tag("span.chip", f"+{len(rest)}", title=words.clipped("\n".join(rest))))
    text = run.note and tag("div.note", words.clipped(run.note, 200), title=words.clipped(run.note))
    return tag("div.run-name", records.run_link(run.project, run.name), " ", *tags, text)


def tag_filter(name: str, value: str) -> str:
    def quoted(text: str) -> str:
        if re.fullmatch(r"[\w./-]+", text):
            return text
        return f"“{text}”" if '"' in text else f'"{text}"'

    return f"{quoted(f'tags.{name}')}={quoted(value)}"


def _setting(value: object) -> Html:
    text = words.number(value) if isinstance(value, float) else words.clipped(value, 24)
    return tag("span", mono(text), title=words.clipped(value))


def _standing(metric: Metric, run: tk.RunInfo) -> tuple[object, object]:
    last, low, high = map(words.number, metric.of(run))
    if metric.direction:
        return last, tag("b", low if metric.direction == "min" else high)
    return last, muted(low if low == high else f"{low} … {high}")


def trash(runs: Sequence[tk.TrashedRun]) -> None:
    if not runs:
        callout("No such run is in the trash. A removed run waits there for 24 hours.")
        return
    shown, pager = url.page("page", len(runs), _PAGE)

    def row(run: tk.TrashedRun) -> list[object]:
        left = (run.expires - datetime.now(UTC)).total_seconds()
        return [
            ticks.box(run.ref),
            tag("div.run-name", concat(muted(f"{run.project} / "), tag("strong", run.name))),
            f"{run.checkpoints:,}",
            tk.format_size(run.size),
            records.when(run.removed),
            words.duration(left) if left > 0 else "expired",
        ]

    everything = ticks.box_of_all([run.ref for run in runs[shown]])
    header = [everything, "Run in the trash", "Checkpoints", "Size", "Removed", "Time left"]
    table(header, map(row, runs[shown]), right=range(2, 6), height=_HEIGHT)
    note(pager)
