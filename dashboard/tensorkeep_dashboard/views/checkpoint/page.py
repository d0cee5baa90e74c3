"""Chooses a checkpoint, says what it is and why it is kept, and offers to change that."""

from collections.abc import Sequence
from contextlib import suppress

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import (
    callout,
    guarded,
    note,
    section,
    tiles,
    title,
)
from tensorkeep_dashboard.components.markup import Html, chip, concat, facts, link, muted
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import changes, difference, evaluation, lineage, tensors

_TILES = 24


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry = context.registry
    run = records.current_run([run for run in runs if run.checkpoints] or runs)
    if url.get("id"):
        with suppress(tk.NotFoundError):  # A link by id outlives a rename of its run.
            run = records.run_of(registry.get(f"{run}@id:{url.get('id')}"))
        if run != url.get("run"):
            st.query_params["run"] = run
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        records.run_picker(runs, ["tab"])
        saved = {checkpoint.id: checkpoint for checkpoint in registry.checkpoints(run)[::-1]}
        if saved and not url.get("id"):
            st.query_params["id"] = next(iter(saved))
        chosen = url.get("id")
        labels = {key: words.checkpoint(each) for key, each in saved.items()}
        st.selectbox(
            "Checkpoint",
            labels,
            format_func=labels.__getitem__,
            label_visibility="collapsed",
            width=220,
            **url.bind("id", chosen if chosen in labels else None, keep=["run", "tab", "tensor"]),
        )
    if not chosen:
        with heading:
            title("Checkpoint")
        callout(f"{run} has no checkpoints. Each run.save(…) makes one.")
        return
    checkpoint = saved.get(chosen) or registry.get(f"{run}@id:{chosen}")
    versions = [each for each in registry.versions(run) if each.checkpoint.id == checkpoint.id]
    with heading:
        name = concat(muted(f"{checkpoint.run} @ "), f"{checkpoint.step:,}")
        about = {
            "run": link(url.to("run", run=run), run),
            "saved": words.moment(checkpoint.created),
            "size": tk.format_size(checkpoint.size),
        }
        title(name, records.flags(checkpoint), _aliases(versions), note=facts(about))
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


def _aliases(versions: Sequence[tk.RegisteredVersion]) -> Html:
    def address(version: tk.RegisteredVersion) -> Html:
        names = [f"{version.name}/{version.version}"]
        names += [f"{version.name}@{alias}" for alias in version.aliases]
        return link(url.to("models", q=version.name), *(chip(name, "good") for name in names))

    return concat(*map(address, versions))


def _overview(context: Context, checkpoint: tk.Checkpoint, run: str) -> None:
    registry = context.registry
    shown, pager = url.page("metrics", len(checkpoint.metrics), _TILES)
    if checkpoint.metrics:
        tiles(words.numbers(dict(list(checkpoint.metrics.items())[shown])))
    if pager:
        note("Metrics: ", pager)
    left, right = st.columns([1.75, 1], gap="medium")
    with left, st.container(gap="xsmall"):
        section("Load it")
        address, ref = words.quoted(registry.url), words.quoted(checkpoint.ref)
        st.code(f"tk.Registry({address}).load_into(model, {ref})", "python", wrap_lines=True)
        with guarded():
            lineage.render(registry, checkpoint)
    with right, st.container(gap="xsmall"), guarded():
        trash = registry.trash(run) if checkpoint.trashed or checkpoint.slimmed else []
        removals = [item for item in trash if item.checkpoint.id == checkpoint.id]
        if checkpoint.trashed:
            section("Why it was removed", records.reasons([item.reason for item in removals]))
        else:
            _fate(registry.explain(run), checkpoint)
        if checkpoint.slimmed and not checkpoint.trashed:
            where = f"in the trash: {removals[0].reason}" if removals else "gone for good"
            note(f"Its optimizer state is {where}.")
        changes.render(context, checkpoint, in_trash=bool(removals))


def _fate(plan: tk.Plan, checkpoint: tk.Checkpoint) -> None:
    def why(decisions: list[tk.Decision]) -> Sequence[str]:
        return next((each.reasons for each in decisions if each.checkpoint.id == checkpoint.id), ())

    if due := why(plan.removed):
        section("The next pruning removes it", records.reasons(due))
    else:
        section("Why it is kept", records.reasons(why(plan.kept)))
    if slimming := why(plan.slimmed):
        callout(f"The next pruning takes its optimizer state: {'; '.join(slimming)}.", "warn")
