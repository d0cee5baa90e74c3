"""A checkpoint's tensors, and the values of the chosen one."""

import math

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import charts, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section, show, table
from tensorkeep_dashboard.components.markup import chip, concat, facts, link, mono, muted
from tensorkeep_dashboard.context import Context

_PAGE = 100


def render(context: Context, checkpoint: tk.Checkpoint) -> None:
    tensors = context.registry.tensors(checkpoint)
    if not tensors:
        callout("This checkpoint holds no tensors.")
        return
    tensors = sorted(tensors, key=lambda tensor: tensor.normalized is None)
    chosen = next((tensor for tensor in tensors if tensor.name == url.get("tensor")), tensors[0])
    left, right = st.columns([1.75, 1], gap="medium")
    with left:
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
                link(
                    url.here(tensor=t.name),
                    mono(t.name),
                    aria_current="true" if t is chosen else None,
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
        _values(context.registry, checkpoint.ref, chosen)


def _values(registry: tk.Registry, ref: str, tensor: tk.TensorInfo) -> None:
    section(tensor.normalized or tensor.name, f"{words.shape(tensor.shape)} {tensor.dtype}")
    summary = _summary(registry, ref, tensor.name)
    counts = {"NaN": summary.nan, "infinite": summary.infinite}
    show(concat(*(chip(f"{n:,} {name}", "bad" if n else "") for name, n in counts.items())))
    if sum(summary.counts):
        charts.histogram(summary.counts, summary.edges, height=260)
        figures = {"min": summary.min, "max": summary.max, "mean": summary.mean, "std": summary.std}
        show(facts(words.numbers(figures)))


@st.cache_resource(max_entries=256, show_spinner="Reading the tensor")
def _summary(_registry: tk.Registry, ref: str, name: str) -> tk.TensorSummary:
    return _registry.tensor_summary(ref, name)
