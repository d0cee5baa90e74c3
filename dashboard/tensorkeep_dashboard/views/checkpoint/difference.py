"""How far each layer has moved from another checkpoint."""

import math
from collections import Counter
from collections.abc import Sequence

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, table
from tensorkeep_dashboard.components.markup import Tone, bar, chip, concat, mono
from tensorkeep_dashboard.context import Context

_PAGE = 100
_TONES: dict[str, Tone] = {
    "added": "good",
    "removed": "bad",
    "reshaped": "warn",
    "changed": "accent",
}


def render(context: Context, checkpoint: tk.Checkpoint, runs: Sequence[tk.RunInfo]) -> None:
    own = records.run_of(checkpoint)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        refs = [run.ref for run in runs if run.checkpoints or run.ref == own]
        run = url.select("From run", "from_run", refs, default=own, width=300)
        others = {c.id: c for c in context.registry.checkpoints(run)[::-1] if c.id != checkpoint.id}
        if others:
            earlier = (c.id for c in others.values() if c.created < checkpoint.created)
            other = url.select(
                "From checkpoint",
                "from_id",
                list(others),
                default=next(earlier, None),
                text=lambda key: words.checkpoint(others[key]),
                width=260,
            )
            order = url.switch(
                "Order", "order", {"model": "As in the model", "moved": "Most moved"}
            )
    if not others:
        callout("That run has no other checkpoint. Choose another run.")
        return
    diff = _diff(context.registry, others[other].ref, checkpoint.ref)
    counts = Counter(tensor.change for tensor in diff.tensors)
    chips = (chip(f"{n:,} {change}", _TONES.get(change, "")) for change, n in counts.items())
    tensors = diff.tensors
    if order == "moved":
        tensors = sorted(tensors, key=lambda tensor: -_movement(tensor))
    shown, pager = url.page("page", len(tensors), _PAGE)
    section("By layer", concat(*chips))
    widest = max(filter(math.isfinite, map(_movement, tensors)), default=0) or 1
    rows = (
        [
            mono(tensor.name),
            chip(tensor.change, _TONES.get(tensor.change, "")),
            _shapes(tensor),
            bar(min(_movement(tensor) / widest, 1)) if tensor.relative else None,
            "–" if tensor.relative is None else f"{words.number(100 * tensor.relative)}%",
            words.number(tensor.distance),
            words.number(tensor.largest),
        ]
        for tensor in tensors[shown]
    )
    header = ["Tensor", "Change", "Shape", "", "Relative", "L2 distance", "Largest change"]
    table(header, rows, right=[4, 5, 6], height=520)
    note(pager)
    if diff.config:
        section("Config differences")
        changes = (
            [key, *(mono(words.clipped(repr(v))) for v in pair)]
            for key, pair in diff.config.items()
        )
        table(["Key", diff.a, diff.b], changes, wrap=[1, 2], height=420)


def _shapes(tensor: tk.TensorChange) -> str:
    shapes = (words.shape(each) for each in (tensor.before, tensor.after) if each is not None)
    return " → ".join(dict.fromkeys(shapes))


def _movement(tensor: tk.TensorChange) -> float:
    """A tensor's relative change. One that cannot be measured counts as infinite."""
    if tensor.change == "same":
        return 0
    return math.inf if tensor.relative is None or math.isnan(tensor.relative) else tensor.relative


@st.cache_resource(max_entries=16, show_spinner="Comparing the tensors")
def _diff(_registry: tk.Registry, a: str, b: str) -> tk.Diff:
    return _registry.diff(a, b)
