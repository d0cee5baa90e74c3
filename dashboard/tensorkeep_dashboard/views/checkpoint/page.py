"""Chooses a checkpoint, says what it is and why it is kept, and offers to change that."""

from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import (
    callout,
    guarded,
    note,
    section,
    show,
    tiles,
    title,
)
from tensorkeep_dashboard.components.markup import concat, facts, link, muted
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import difference, evaluation, tensors

_TILES = 24


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry = context.registry
    run = records.current_run([run for run in runs if run.checkpoints] or runs)
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        url.picker("Run", "run", [each.ref for each in runs], ["tab"], width=300)
        saved = {checkpoint.id: checkpoint for checkpoint in registry.checkpoints(run)[::-1]}
        if saved and not url.get("id"):
            st.query_params["id"] = next(iter(saved))
        chosen = url.get("id")
        labels = {key: words.checkpoint(each) for key, each in saved.items()}
        keep = ["run", "tab", "tensor"]
        url.picker("Checkpoint", "id", labels, keep, format_func=labels.__getitem__, width=220)
    if not chosen:
        with heading:
            title("Checkpoint")
        callout(f"{run} has no checkpoints. Each run.save(…) makes one.")
        return
    checkpoint = saved.get(chosen) or registry.get(f"{run}@id:{chosen}")
    with heading:
        name = concat(muted(f"{checkpoint.run} @ "), f"{checkpoint.step:,}")
        about = {
            "run": link(url.to("run", run=run), run),
            "saved": words.moment(checkpoint.created),
            "size": tk.format_size(checkpoint.size),
        }
        title(name, records.flags(checkpoint), note=facts(about))
    actions.show_outcome()
    _overview(context, checkpoint, run)

    tabs = {"tensors": "Tensors", "difference": "Difference", "evaluation": "Evaluation"}
    tab = url.tabs(tabs, keep=["run", "id"])
    if tab == "tensors":
        tensors.render(context, checkpoint)
    elif tab == "difference":
        difference.render(context, checkpoint, runs)
    else:
        evaluation.render(context, checkpoint)


def _overview(context: Context, checkpoint: tk.Checkpoint, run: str) -> None:
    if checkpoint.metrics:
        tiles(words.numbers(dict(list(checkpoint.metrics.items())[:_TILES])))
    left, right = st.columns([1.75, 1], gap="medium")
    with left:
        section("Load it")
        address, ref = words.quoted(context.registry.url), words.quoted(checkpoint.ref)
        st.code(f"tk.Registry({address}).load_into(model, {ref})", "python", wrap_lines=True)
    with right, st.container(gap="xsmall"):
        with guarded():
            _why(context.registry, checkpoint, run)
        with st.container(horizontal=True):
            _buttons(context, checkpoint)


def _why(registry: tk.Registry, checkpoint: tk.Checkpoint, run: str) -> None:
    if checkpoint.trashed:
        removals = (t for t in registry.trash(run) if t.checkpoint.id == checkpoint.id)
        heading, reasons = "Why it was removed", tuple(removal.reason for removal in removals)
    else:
        plan = registry.explain(run)
        kept = [d for d in plan.kept if d.checkpoint.id == checkpoint.id]
        due = [d for d in plan.removed if d.checkpoint.id == checkpoint.id]
        heading = "Why it is kept" if kept else "The next pruning removes it"
        reasons = tuple(reason for decision in kept + due for reason in decision.reasons)
    section(heading, records.reasons(reasons))


def _buttons(context: Context, checkpoint: tk.Checkpoint) -> None:
    registry = context.registry

    def pin() -> str:
        return f"{registry.pin(checkpoint)} is pinned. No policy will remove it."

    def unpin() -> str:
        return f"{registry.unpin(checkpoint)} is no longer pinned."

    def remove() -> str:
        return f"{registry.remove(checkpoint)} is in the trash."

    if checkpoint.trashed:
        if actions.button(context, "Undelete", icon=":material/restore_from_trash:"):
            actions.perform(partial(actions.undelete, registry, checkpoint))
        return
    if checkpoint.pinned:
        if actions.button(context, "Unpin", icon=":material/keep_off:"):
            actions.confirm(
                f"Unpin {checkpoint}? Its policy may then remove it.", "Unpin it", unpin
            )
    elif actions.button(context, "Pin", icon=":material/keep:"):
        actions.perform(pin)
    if actions.button(context, "Promote", icon=":material/rocket_launch:"):
        _promote(registry, checkpoint)
    if actions.button(context, "Remove", icon=":material/delete:"):
        question = f"Remove {checkpoint}? It stays in the trash for 24 hours, then it is gone."
        actions.confirm(question, "Move it to the trash", remove)


@st.dialog("Promote")
def _promote(registry: tk.Registry, checkpoint: tk.Checkpoint) -> None:
    show(f"{checkpoint} becomes a version in MLflow's Model Registry, which also protects it.")
    with st.form("promote", border=False):
        name = st.text_input("Model name", checkpoint.run).strip()
        alias = st.text_input("Alias", placeholder="Optional, such as champion").strip()
        note("If another version has that alias, it moves to this one.")
        submitted = st.form_submit_button("Promote it", type="primary")

    def promote() -> str:
        version = registry.promote(checkpoint, name, alias=alias or None)
        return f"{checkpoint} is now models:/{version.name}/{version.version}."

    if submitted:
        actions.perform(promote)
