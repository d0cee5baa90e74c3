"""The Run view: live charts with running statistics, then checkpoints, config and environment."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import attachments, records, url, words
from tensorkeep_dashboard.components.display import guarded, show, title
from tensorkeep_dashboard.components.markup import chip, concat, facts, link, muted, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.run import curves, tables
from tensorkeep_dashboard.views.run.history import History

_REFRESH_SECONDS = 1.5
_AGE_SECONDS = 5
_VIEW_SETTINGS = ("x", "y", "smoothing", "last")


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry, ref = context.registry, records.current_run(runs)
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        records.run_picker(runs, _VIEW_SETTINGS)
        buttons = st.container(width="content")
    history = History.of(registry, ref)
    run = history.run
    with heading:
        logs_samples = any(a.samples and a.step is not None for a in registry.attachments(run))
        _heading(run, len(history.attempts[1:]), logs_samples)
    content = partial(history.csv, abandoned=url.get("abandoned") == "1")
    icon = ":material/download:"
    buttons.download_button(
        "CSV", content, history.file_name(), "text/csv", on_click="ignore", icon=icon
    )

    with st.container():
        _annotations(run)
        with guarded():
            curves.render(history)
    left, right = st.columns([1.5, 1], gap="medium")
    with left:
        with guarded():
            tables.checkpoints(registry, run)
        with guarded():
            attachments.render(context, run)
        tables.resumes(history.attempts)
    with right:
        tables.keys("Config", run.config)
        if history.attempts:
            tables.keys("Environment", history.attempts[-1].environment)

    records.redraw_on_change(
        lambda: _state(registry.run(ref), registry.checkpoints(ref)),
        _state(run, history.saved),
        seconds=_REFRESH_SECONDS,
    )


def _state(run: tk.RunInfo, saved: Sequence[tk.Checkpoint]) -> str:
    # As text, so that a NaN equals itself. A record's own repr leaves too much out.
    return repr((run.status, run.updated, run.tags, run.note, [vars(each) for each in saved]))


# On a timer of its own: a training that hangs changes nothing, but its last update still ages.
@st.fragment(run_every=_AGE_SECONDS)
def _heading(run: tk.RunInfo, resumes: int, logs_samples: bool) -> None:
    about = {
        "step": words.step(run.last_step),
        "checkpoints": f"{run.checkpoints:,} ({tk.format_size(run.size)})",
        "started": words.moment(run.created),
        "updated": words.ago(run.updated),
        "resumes": resumes or None,
    }
    predictions = link(url.to("predictions", run=run.ref), "Predictions over training")
    name = concat(muted(f"{run.project} / "), run.name)
    title(name, records.status(run), predictions if logs_samples else None, note=facts(about))


def _annotations(run: tk.RunInfo) -> None:
    tags = [chip(words.clipped(f"{k}={v}" if v else k, 80)) for k, v in run.tags.items()]
    if tags or run.note:
        show(tag("div.annotations", *tags, tag("p", run.note) if run.note else None))
