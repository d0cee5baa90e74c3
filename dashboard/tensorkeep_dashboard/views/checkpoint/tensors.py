"""A checkpoint's tensors, and the values of the chosen one."""

import math

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import charts, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section, show, table
from tensorkeep_dashboard.components.markup import chip, concat, facts, link, mono, muted
from tensorkeep_dashboard.context import Context

_PAGE = 100
_READ_UNASKED = 256 << 20


def render(context: Context, checkpoint: tk.Checkpoint) -> None:
    tensors = context.registry.tensors(checkpoint)
    if not tensors:
        callout("This checkpoint holds no tensors.")
        return
    left, right = st.columns([1.75, 1], gap="medium")
    with left:
        bad: dict[str, int] = {}
        with st.container(), guarded():
            bad = _look_for_nan(context.registry, checkpoint)
        tensors.sort(key=lambda tensor: (tensor.name not in bad, tensor.normalized is None))
        wanted = url.get("tensor") or tensors[0].name
        chosen = next((tensor for tensor in tensors if tensor.name == wanted), None)
        with st.container(horizontal=True, vertical_alignment="center"):
            weights = sum(math.prod(t.shape) for t in tensors if t.normalized is not None)
            section(words.counted(len(tensors), "tensor"), f"{weights:,} values in the weights")
            text = url.search(
                "Find a tensor",
                placeholder="Name",
                live=True,
                width=240,
                label_visibility="collapsed",
            )
        found = [tensor for tensor in tensors if text.casefold() in tensor.name.casefold()]
        shown, pager = url.page("page", len(found), _PAGE)
        rows = (
            [
                concat(
                    link(
                        url.here(tensor=t.name),
                        mono(t.name),
                        aria_current="true" if t is chosen else None,
                    ),
                    " ",
                    chip(f"{bad[t.name]:,} not finite", "bad") if t.name in bad else None,
                ),
                muted("–") if t.normalized is None else mono(t.normalized),
                words.shape(t.shape),
                t.dtype,
                tk.format_size(t.size),
            ]
            for t in found[shown]
        )
        header = ["Saved as", "Served as", "Shape", "Type", "Size"]
        table(header, rows, right=[4], wrap=[0, 1], height=460)
        note(pager)
    with right, st.container(border=True), guarded():
        if chosen:
            _values(context.registry, checkpoint.ref, chosen)
        else:
            callout(f"This checkpoint has no tensor {wanted}. Choose one from the list.", "warn")


def _look_for_nan(registry: tk.Registry, checkpoint: tk.Checkpoint) -> dict[str, int]:
    """Count the values that are not finite, in a large checkpoint only on request."""
    label = f"Count NaN and infinities, which reads {tk.format_size(checkpoint.size)}"
    if checkpoint.size > _READ_UNASKED and not url.toggle(label, "count"):
        return {}
    if bad := _nonfinite(registry, checkpoint.ref, checkpoint.slimmed):
        values = words.counted(sum(bad.values()), "value")
        callout(f"NaN or infinite: {values} in {words.counted(len(bad), 'tensor')}.", "bad")
    else:
        note("No value is NaN or infinite.")
    return bad


@st.cache_resource(max_entries=64, show_spinner="Looking for NaN")
def _nonfinite(_registry: tk.Registry, ref: str, slimmed: bool) -> dict[str, int]:
    return _registry.nonfinite(ref)


def _values(registry: tk.Registry, ref: str, tensor: tk.TensorInfo) -> None:
    section(tensor.normalized or tensor.name, f"{words.shape(tensor.shape)} {tensor.dtype}")
    summary = _summary(registry, ref, tensor.name)
    counts = {"NaN": summary.nan, "infinite": summary.infinite}
    show(concat(*(chip(f"{n:,} {name}", "bad" if n else "") for name, n in counts.items())))
    if sum(summary.counts):
        charts.histogram(summary.counts, summary.edges, height=260)
        figures = {"min": summary.min, "max": summary.max, "mean": summary.mean}
        show(facts(words.numbers(figures | {"population std": summary.std})))


@st.cache_resource(max_entries=256, show_spinner="Reading the tensor")
def _summary(_registry: tk.Registry, ref: str, name: str) -> tk.TensorSummary:
    return _registry.tensor_summary(ref, name)
