"""The filters, and what is drawn of the runs that pass them."""

from collections.abc import Callable, Sequence

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, guarded, title
from tensorkeep_dashboard.components.markup import chip, concat, link, muted
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.runs import columns, comparison, listing, sweep, ticks, tidy

_STATUSES = {"": "All", **{status: status for status in records.STATUSES}, "trash": "in the trash"}


def render(context: Context) -> None:
    runs = context.recent_runs(*ticks.refs())  # The poll below brings it up to date.
    wanted = url.get("status") == "trash" or not runs or ticks.absent(runs)
    trashed = context.trashed_runs() if wanted else []
    if not runs and not trashed:
        records.show_first_steps(context)
        return
    _heading(runs)
    with st.container(horizontal=True):
        project = _filters(sorted({r.project for r in runs} | {r.project for r in trashed}))
    asking = False
    with st.container(), guarded():
        if url.get("status") == "trash" or not runs:
            theirs = [each for each in trashed[::-1] if project in ("", each.project)]
            listing.trash(_searched(theirs, lambda each: each.ref))
            shown = None
        else:
            shown = _body(context, runs, project)
        ticked = ticks.among(runs)
        asking = tidy.render(context, ticked, ticks.among(trashed), ticks.absent([*runs, *trashed]))
        actions.show_outcome()
        if ticked and shown:
            comparison.render(context.registry, ticked, [metric.name for metric in shown.metrics])
    if not asking:  # Drawing again would close the dialog.
        records.redraw_on_change(lambda: _progress(context.runs()), _progress(runs), seconds=5)


def _heading(runs: Sequence[tk.RunInfo]) -> None:
    running = sum(run.status == "running" for run in runs)
    projects = words.counted(len({run.project for run in runs}), "project")
    total = f"{words.counted(len(runs), 'run')} in {projects}. Tick runs to compare or tidy them."
    title("Runs", chip(f"{running:,} running", "accent") if running else None, muted(total))


def _progress(runs: Sequence[tk.RunInfo]) -> object:
    """What calls for drawing the page again. No age is outdated sooner than the youngest."""
    parts = [(r.ref, r.status, r.updated, r.checkpoints, r.tags, r.note, r.results) for r in runs]
    return parts, runs and words.ago(max(run.updated for run in runs))


def _filters(projects: list[str]) -> str:
    """Draw the filters, and return the chosen project; empty for all."""
    url.search("Search", placeholder="Name, tag or note", live=True, width=220)
    # A link may name a project that has no runs any more, which is not the same as all of them.
    options = [*dict.fromkeys(["", *projects, url.get("project")])]
    project = url.select(
        "Project",
        "project",
        options,
        text=lambda name: name or "All",
        keep=["q", "status", "config", "compare", "view", "best"],
        width=180,
    )
    url.select("Status", "status", list(_STATUSES), text=_STATUSES.__getitem__, width=150)
    example = "lr<0.01 val_loss:min<0.5 tags.stage=draft"
    st.text_input("Filter", placeholder=example, **url.bind("config", url.get("config")))
    return project


def _searched(runs: list[ticks.Listed], text: Callable[[ticks.Listed], str]) -> list[ticks.Listed]:
    wanted = url.get("q").casefold().split()
    return [run for run in runs if all(word in text(run).casefold() for word in wanted)]


def _body(context: Context, runs: list[tk.RunInfo], project: str) -> columns.Columns | None:
    own = [run for run in runs if project in ("", run.project)]
    where, status = url.get("config").strip(), url.one_of("status", list(_STATUSES))
    found = context.runs_where(project or None, where) if where and own else own
    found = _searched([run for run in found if status in ("", run.status)], _text)
    if not found:
        callout(concat("No run matches. ", link("./", "Clear the filters")))
    if not own:
        return None
    with st.container(horizontal=True, vertical_alignment="bottom"):
        view = url.switch("View", "view", {"table": "Table", "sweep": "Sweep"})
        shown = columns.choose(context, project or None, found or own, ticks.among(runs))
    if found and view == "sweep":
        sweep.render(found, shown)
    elif found:
        listing.render(found, shown)
    return shown


def _text(run: tk.RunInfo) -> str:
    return " ".join([run.ref, *(f"{k}={v}" for k, v in run.tags.items()), run.note or ""])
