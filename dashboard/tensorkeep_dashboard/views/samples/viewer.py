"""One field in full: as an image, a line, a table or text, with its statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import streamlit as st

from tensorkeep_dashboard.components import charts, pictures, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, show, table
from tensorkeep_dashboard.components.markup import facts, muted
from tensorkeep_dashboard.components.pictures.fields import Field, Index

_LINE_POINTS = 1_000_000
_LINES = 8
_ROWS, _COLUMNS = 100, 30


def view(field: Field, fields: Mapping[str, Field]) -> pictures.Look | None:
    """Draw a field and its controls, and return its look if it is shown as an image.

    `fields` are the candidates for overlays.
    """
    if field.node.problem:
        callout(field.node.problem, "warn")
        return None
    if field.node.warning:
        callout(field.node.warning, "warn")
    if not field.views:
        null = field.node.shape is None
        callout("A null dataset: it has a type but no values." if null else "It holds no values.")
        return None
    stage, side = st.columns([2.1, 1], gap="medium")
    shown, sliders = stage.container(), stage.container()
    kind = field.views[0]
    with side:
        if len(field.views) > 1:
            kind = url.switch("Show as", "as", {view: view.title() for view in field.views})
        look, layers = None, []
        with guarded():
            if kind == "image":
                look = pictures.controls(field, fields.values(), sliders=sliders)
                layers = pictures.layer_controls(field, look, fields)
        index = _window(field, kind) if kind in ("line", "table") else ()
    with stage:
        with shown, guarded():
            if look:
                picture = pictures.draw(field, look, *layers, height=480)
                show(picture.html)
                # Below the sliders, which would otherwise jump as the legend changes its height.
                with stage:
                    show(pictures.legend(picture.keys))
            elif kind == "line":
                _line(field, index)
            elif kind == "table":
                _table(field, index)
            elif kind == "text":
                value = text(field, field.only_value())
                st.code(words.clipped(value, 100_000), language=None, wrap_lines=True)
        _note_window(field, index)
        if field.node.numeric and field.size > 1:
            with guarded():
                _statistics(field, look)
    return look


def text(field: Field, value: Any) -> str:
    if field.node.labels:
        return f"{field.node.labels.get(int(value), '?')} ({value})"
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=5, threshold=40, separator=", ")
    return f"{value:.7g}" if isinstance(value, np.inexact) else str(value)


def _window(field: Field, kind: str) -> Index:
    """Draw sliders that choose the part that a line or a table shows, and return its index.

    The last one or two axes are shown up to a limit. Each other axis is cut at one position.
    """
    long = [axis for axis, size in enumerate(field.shape) if size > 1]
    if kind == "table":
        shown = long[-1:] if _is_compound(field) else long[-2:]
        limits = dict(zip(shown, (_ROWS, _COLUMNS), strict=False))
    elif len(long) > 1 and field.shape[long[-1]] <= _LINES:
        limits = {long[-2]: _LINE_POINTS // _LINES, long[-1]: _LINES}
    else:
        limits = {long[-1]: _LINE_POINTS}
    index: list[int | slice] = []
    for axis, size in enumerate(field.shape):
        if axis in limits:
            starts = size if size > limits[axis] else 1
            label = "First row" if axis == min(limits) else "First column"
            start = pictures.position(label, f"start{axis}", starts)
            index.append(slice(start, min(start + limits[axis], size)))
        else:
            index.append(pictures.position(f"Position on axis {axis}", f"axis{axis}", size))
    return tuple(index)


def _note_window(field: Field, index: Index) -> None:
    parts = [
        (part, size)
        for part, size in zip(index, field.shape, strict=False)
        if isinstance(part, slice)
    ]
    for noun, (part, size) in zip(("Rows", "Columns"), parts, strict=False):
        if part.stop - part.start < size:
            note(f"{noun} {part.start:,} to {part.stop - 1:,} of {size:,}.")


def _is_compound(field: Field) -> bool:
    return (field.node.dtype or "").startswith("{")


def _positions(index: Index) -> list[range]:
    return [range(part.start, part.stop) for part in index if isinstance(part, slice)]


def _line(field: Field, index: Index) -> None:
    rows = _positions(index)[0]
    columns = field.numbers(index).reshape(len(rows), -1).T
    names = [field.name] if len(columns) == 1 else [f"column {i}" for i in range(len(columns))]
    x = np.arange(rows.start, rows.stop, dtype=np.float64)
    lines = [charts.Line(name, x, y) for name, y in zip(names, columns, strict=True)]
    charts.lines(lines, key=f"line-{field.node.path}", height=340, legend=len(lines) > 1)


def _table(field: Field, index: Index) -> None:
    values = field.read(index)
    rows, *columns = _positions(index)
    header: list[Any] = [*columns[0]] if columns else [*(values.dtype.names or ["Value"])]
    cells = values if columns or values.dtype.names else ([value] for value in values)
    body = (
        [muted(row), *(words.clipped(text(field, value), 500) for value in line)]
        for row, line in zip(rows, cells, strict=True)
    )
    everything = range(1, len(header) + 1)
    numeric = field.node.numeric and len(header) > 1
    right, wrap = (everything, ()) if numeric else ((), everything)
    table(["", *header], body, right=right, wrap=wrap, height=420)


def _statistics(field: Field, look: pictures.Look | None) -> None:
    """Of the whole field; or if one channel is shown, of that, since modalities differ in range."""
    scope: str | None
    axes = look and look.plane(field).axes
    if look and axes and axes.channel_count > 1 and isinstance(look.channel, int):
        stats, scope = field.statistics(axes.channel_axis, look.channel), f"channel {look.channel}"
    else:
        stats, scope = field.statistics(), "the volume" if axes and axes.is_volume else None
    summary = {"min": stats.min, "max": stats.max, "mean": stats.mean, "population std": stats.std}
    apart = {"NaN": stats.nan, "infinite": stats.infinite, "fill value": stats.fill}
    show(
        facts(
            {"over": scope}
            | words.numbers(summary if stats.count else {})
            | {"values": f"{stats.count:,}"}
            | {name: f"{count:,}" for name, count in apart.items() if count}
        )
    )
    if stats.partial:
        note("Too large to read whole: these figures come from evenly spaced blocks of it.")
    if "complex" in (field.node.dtype or ""):
        note("Charts and figures show the magnitude of the complex values.")
    if stats.count:
        charts.histogram(stats.histogram, stats.edges, height=130)
