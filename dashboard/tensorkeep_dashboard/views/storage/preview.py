"""A plan, drawn: its totals, a timeline of what stays and goes, and the reasons."""

from collections import defaultdict
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard import theme
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, table, tiles
from tensorkeep_dashboard.components.markup import Tone, chip

_PAGE = 50
_RUNS = 10
_WARNINGS = 3
_ATTACHMENTS = 20
_CROSS = "path://M2 0L5 3L8 0L10 2L7 5L10 8L8 10L5 7L2 10L0 8L3 5L0 2Z"
_WORDS = {"keep": "stays", "slim": "slimmed", "remove": "goes"}
_FATES: dict[str, tuple[Tone, str, str]] = {
    "stays": ("good", theme.GOOD, "circle"),
    "slimmed": ("warn", theme.WARN, "diamond"),
    "goes": ("bad", theme.BAD, _CROSS),
}


def render(plan: tk.Plan) -> None:
    shown, pager = url.page("warnings", len(plan.warnings), _WARNINGS)
    for warning in plan.warnings[shown]:
        callout(warning, "warn")
    if pager:
        note("Warnings: ", pager)
    tiles(
        {
            "Stay": f"{len(plan.kept):,}",
            "Of those, slimmed": f"{len(plan.slimmed):,}",
            "Go to the trash": f"{len(plan.removed):,}",
            "Attachments that go": f"{len(plan.attachments):,}" if plan.attachments else None,
            "Freed once it is emptied": tk.format_size(plan.bytes_freed),
        }
    )
    if fates := [(_WORDS[fate], decision) for fate, decision in plan.fates()]:
        _checkpoints(fates)
    if plan.attachments:
        _attachments(plan.attachments)


def _attachments(going: list[tk.Discard]) -> None:
    shown, pager = url.page("attachments", len(going), _ATTACHMENTS)
    section(f"{words.counted(len(going), 'attachment')} to the trash", pager)
    rows = (
        [
            each.attachment.name,
            each.attachment.run,
            words.step(each.attachment.step),
            each.reason,
            tk.format_size(each.attachment.size),
        ]
        for each in going[shown]
    )
    table(["Attachment", "Run", "Step", "Why", "Size"], rows, right=[2, 4], wrap=[3])


def _checkpoints(fates: list[tuple[str, tk.Decision]]) -> None:
    fates.sort(key=lambda pair: pair[1].checkpoint.created, reverse=True)
    _timeline(fates)
    shown, pager = url.page("page", len(fates), _PAGE)
    rows = (
        [
            records.checkpoint_link(d.checkpoint, f"{d.checkpoint.run}@{d.checkpoint.step}"),
            chip(fate, _FATES[fate][0]),
            "; ".join(d.reasons),
            tk.format_size(d.checkpoint.size),
            records.when(d.checkpoint.created),
        ]
        for fate, d in fates[shown]
    )
    table(["Checkpoint", "", "Why", "Size", "Saved"], rows, right=[3, 4], wrap=[2], height=400)
    note(pager)


def _timeline(fates: list[tuple[str, tk.Decision]]) -> None:
    changed_first = sorted(fates, key=lambda pair: pair[0] == "stays")
    everyone = list(dict.fromkeys(d.checkpoint.run for _, d in changed_first))
    lanes = {run: lane for lane, run in enumerate(everyone[:_RUNS])}
    points: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for fate, decision in fates:
        if (lane := lanes.get(decision.checkpoint.run)) is not None:
            name = f"step {decision.checkpoint.step:,}: {'; '.join(decision.reasons)}"
            points[fate].append({"name": name, "value": [decision.checkpoint.step, lane]})
    option = {
        "animation": False,
        "grid": {"left": 8, "right": 30, "top": 34, "bottom": 26},
        "legend": {"top": 0, "right": 0, "itemWidth": 12, "itemHeight": 12},
        "tooltip": {"confine": True, "formatter": "{b}"},
        "xAxis": {"type": "value", "scale": True, "minInterval": 1, "splitLine": {"show": False}},
        "yAxis": {
            "type": "category",
            "data": list(lanes),
            "inverse": True,
            "axisLine": {"show": False},
            "splitLine": {"show": True},
            "axisLabel": {"margin": 18, "width": 150, "overflow": "truncate"},
        },
        "series": [
            {
                "type": "scatter",
                "name": fate,
                "data": points[fate],
                "color": colour,
                "symbol": symbol,
                "symbolSize": 10 if fate == "goes" else 14,
                "itemStyle": {"opacity": 1},
                "z": 2 if fate == "goes" else 3,
            }
            for fate, (_, colour, symbol) in _FATES.items()
        ],
    }
    st.echarts_chart(option, height=75 + 30 * len(lanes), alt="What stays and goes, by step")
    if len(everyone) > _RUNS:
        note(f"The timeline shows {_RUNS} of {len(everyone):,} runs; the table lists all.")
