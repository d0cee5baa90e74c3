"""The buttons that tag, rename, remove and undelete the ticked runs."""

from collections.abc import Callable, Sequence
from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show
from tensorkeep_dashboard.components.markup import concat, link
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.runs import ticks

_NAMED = 5


def render(
    context: Context,
    runs: Sequence[tk.RunInfo],
    trashed: Sequence[tk.TrashedRun],
    unknown: Sequence[str],
) -> bool:
    """Returns whether a dialog is open."""
    if not ticks.refs():
        return False
    dialog = None
    with st.container(horizontal=True, vertical_alignment="center", key="ticked"):
        binned = f"In the trash: {_listed([run.ref for run in trashed])}. " if trashed else None
        gone = f"No run is called {_listed(unknown)} any more. " if unknown else None
        untick = link(url.here(compare=None), "Untick all")
        section(f"{len(runs) + len(trashed):,} ticked", concat(binned, gone, untick))
        if runs and actions.button(context, "Tag", needs="train", icon=":material/sell:"):
            dialog = _tag
        if runs and actions.button(context, "Rename", icon=":material/edit:"):
            dialog = _rename
        if runs and actions.button(context, "Remove", icon=":material/delete:"):
            dialog = _remove
        if trashed and actions.button(context, "Undelete", icon=":material/restore_from_trash:"):
            _for_each(trashed, context.registry.undelete_run, "Back from the trash")
    actions.note_refusal(context)
    if dialog:
        dialog(context, runs)
    return dialog is not None


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _attempt(
    runs: Sequence[ticks.Listed], change: Callable[[ticks.Listed], object]
) -> tuple[list[ticks.Listed], list[str]]:
    """Those for which it worked, and why it did not for each of the others."""
    done: list[ticks.Listed] = []
    refusals: list[str] = []
    for run in runs:
        try:
            change(run)
        except (tk.ConflictError, tk.NotFoundError) as error:
            refusals.append(str(error))
        else:
            done.append(run)
    return done, refusals


def _for_each(
    runs: Sequence[ticks.Listed], change: Callable[[ticks.Listed], object], outcome: str
) -> None:
    def action() -> str:
        done, refusals = _attempt(runs, change)
        if not done:
            raise tk.ConflictError("\n".join(refusals))
        said = f"{outcome}: {_listed([run.ref for run in done])}."
        return actions.Partly("\n".join([said, *refusals])) if refusals else said

    actions.perform(action)


@st.dialog("Tag", on_dismiss="rerun")
def _tag(context: Context, runs: Sequence[tk.RunInfo]) -> None:
    show(_listed([run.ref for run in runs]))
    notes = {run.note or "" for run in runs}
    before = next(iter(notes)) if len(notes) == 1 else ""
    with st.form("tag", border=False):
        left, right = st.columns(2)
        name = left.text_input("Tag", placeholder="e.g. stage").strip()
        value = right.text_input("Value", placeholder="Empty removes the tag").strip()
        hint = "Their notes differ. Text here replaces them all." if len(notes) > 1 else None
        text = st.text_area("Note", before, placeholder=hint)
        submitted = st.form_submit_button("Save", type="primary")
    if submitted and "=" in name and not value:  # As it is typed for the command.
        name, _, value = (part.strip() for part in name.partition("="))
    if submitted and not name and (value or text == before):
        callout("Give the tag's name, or change the note.", "bad")
    elif submitted:
        tags = {name: value or None} if name else None
        change = partial(
            context.registry.annotate, tags=tags, note=None if text == before else text
        )
        _for_each(runs, change, "Saved")


@st.dialog("Rename", on_dismiss="rerun")
def _rename(context: Context, runs: Sequence[tk.RunInfo]) -> None:
    show(_listed([run.ref for run in runs]))
    with st.form("rename", border=False):
        if len(runs) == 1:
            new = st.text_input("New name", runs[0].name).strip()
            note("Write project/name to move it to another project.")
        else:
            new = st.text_input("Move them to the project").strip().removesuffix("/") + "/"
        note("A script that resumes a run under its old name starts a new one.")
        submitted = st.form_submit_button("Save", type="primary")

    def rename(run: tk.RunInfo) -> None:
        ticks.follow(run.ref, context.registry.rename(run, new).ref)

    if submitted:
        _for_each(runs, rename, f"Moved to {new}" if new.endswith("/") else "Renamed")


def _remove(context: Context, runs: Sequence[tk.RunInfo]) -> None:
    previews: list[tk.TrashedRun] = []
    going, refusals = _attempt(
        runs, lambda run: previews.append(context.registry.remove_run(run, dry_run=True))
    )
    _confirm_removal(context, going, previews, refusals)


@st.dialog("Remove", on_dismiss="rerun")
def _confirm_removal(
    context: Context,
    going: Sequence[tk.RunInfo],
    previews: Sequence[tk.TrashedRun],
    refusals: Sequence[str],
) -> None:
    if refusals:
        callout("\n".join(refusals), "warn")
    if not going:
        return
    checkpoints = words.counted(sum(each.checkpoints for each in previews), "checkpoint")
    show(
        f"Remove {_listed([each.ref for each in previews])}? That is"
        f" {words.counted(len(going), 'run')} with {checkpoints} and all metrics and attachments"
        f" ({tk.format_size(sum(each.size for each in previews))}). They stay in the trash for 24"
        " hours, then they are gone."
    )
    with st.container(horizontal=True, horizontal_alignment="right"):
        cancelled, confirmed = st.button("Cancel"), st.button("Move to the trash", type="primary")
    if confirmed:
        _for_each(going, context.registry.remove_run, "Moved to the trash")
    elif cancelled:
        st.rerun()
