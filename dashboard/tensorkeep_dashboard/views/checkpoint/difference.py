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
_KEPT = "run", "id", "tab", "order"
_TONES: dict[str, Tone] = {
    "added": "good",
    "removed": "bad",
    "reshaped": "warn",
    "changed": "accent",
}


def render(context: Context, checkpoint: tk.Checkpoint, runs: Sequence[tk.RunInfo]) -> None:
    registry = context.registry
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        other = _baseline(registry, checkpoint, runs)
    if isinstance(other, str):
        callout(other, "warn")
        return
    theirs, ours = ([t.entry for t in registry.tensors(each)] for each in (other, checkpoint))
    entries = [entry for entry in dict.fromkeys(ours) if entry and entry in theirs]
    key = url.get("key")
    with controls:
        if key or len(set(ours) - {None}) > 1:
            selection = url.bind("key", key if key in entries else None)
            st.selectbox("Entry", entries, index=None, placeholder="All", width=200, **selection)
        order = url.switch("Order", "order", {"model": "As in the model", "moved": "Most moved"})
    diff = _diff(registry, other.ref, checkpoint.ref, key or None, checkpoint.slimmed)
    tensors = diff.most_moved() if order == "moved" else diff.tensors
    _layers(sorted(tensors, key=lambda tensor: not tensor.nonfinite))
    if diff.left_out:
        what = "are not in this entry" if key else "are an optimizer's, or integers outside a model"
        note(f"Not compared: {words.counted(diff.left_out, 'tensor')}, which {what}.")
    if diff.config:
        section("Config differences", "A dash is a key that is None, or not set.")
        changes = (
            [key, *("–" if v is None else mono(words.clipped(repr(v))) for v in pair)]
            for key, pair in diff.config.items()
        )
        table(["Key", diff.a, diff.b], changes, wrap=[1, 2], height=420)


def _baseline(
    registry: tk.Registry, checkpoint: tk.Checkpoint, runs: Sequence[tk.RunInfo]
) -> tk.Checkpoint | str:
    """Draw the choice of the checkpoint to compare with. Returns it, or why there is none."""
    own = records.run_of(checkpoint)
    run = url.get("from_run") or own
    refs = [each.ref for each in runs if each.checkpoints or each.ref in (own, run)]
    selection = url.bind("from_run", run if run in refs else None, keep=_KEPT)
    url.run_box("From run", refs, run, selection, width=300)
    if run not in (*refs, own):
        return f"There is no run {run}. Choose one from the list."
    others = {c.id: c for c in registry.checkpoints(run)[::-1] if c.id != checkpoint.id}
    if not others:
        return "That run has no other checkpoint. Choose another run."
    earlier = (c.id for c in others.values() if c.created < checkpoint.created)
    chosen = url.get("from_id") or next(earlier, next(iter(others)))
    labels = {key: words.checkpoint(each) for key, each in others.items()}
    selection = url.bind("from_id", chosen if chosen in others else None)
    st.selectbox("From checkpoint", labels, format_func=labels.__getitem__, width=260, **selection)
    return others.get(chosen) or f"{run} has no other checkpoint with the id {chosen}. Choose one."


def _layers(tensors: Sequence[tk.TensorChange]) -> None:
    counts = Counter(tensor.change for tensor in tensors)
    chips = [chip(f"{n:,} {change}", _TONES.get(change, "")) for change, n in counts.items()]
    if broken := sum(bool(tensor.nonfinite) for tensor in tensors):
        chips.insert(0, chip(f"{broken:,} with NaN or infinities", "bad"))
    section("By layer", concat(*chips))
    shown, pager = url.page("page", len(tensors), _PAGE)
    widest = max(map(_movement, tensors), default=0) or 1
    rows = (
        [
            mono(tensor.name),
            concat(
                chip(tensor.change, _TONES.get(tensor.change, "")),
                chip(f"{tensor.nonfinite:,} not finite", "bad") if tensor.nonfinite else None,
            ),
            _shapes(tensor),
            bar(_movement(tensor) / widest) if _movement(tensor) else None,
            _relative(tensor),
            words.number(tensor.distance),
            words.number(tensor.largest),
        ]
        for tensor in tensors[shown]
    )
    header = ["Tensor", "Change", "Shape", "", "Relative", "L2 distance", "Largest change"]
    table(header, rows, right=[4, 5, 6], height=520)
    note(pager)
    if unread := sum(tensor.change == "same" and tensor.nonfinite is None for tensor in tensors):
        skipped = words.counted(unread, "unchanged tensor")
        note(f"Not searched for NaN: {skipped}. The Tensors tab searches all.")


def _relative(tensor: tk.TensorChange) -> str:
    if tensor.relative is None:
        return "from zero" if tensor.distance else "–"
    return words.number(100 * tensor.relative) + "%" * math.isfinite(tensor.relative)


def _shapes(tensor: tk.TensorChange) -> str:
    shapes = (words.shape(each) for each in (tensor.before, tensor.after) if each is not None)
    return " → ".join(dict.fromkeys(shapes))


def _movement(tensor: tk.TensorChange) -> float:
    """The length of a tensor's bar. A change that cannot be measured has none."""
    return tensor.relative if tensor.relative and math.isfinite(tensor.relative) else 0


@st.cache_resource(max_entries=16, show_spinner="Comparing the tensors")
def _diff(_registry: tk.Registry, a: str, b: str, key: str | None, slimmed: bool) -> tk.Diff:
    return _registry.diff(a, b, key=key, whole=key is None)
