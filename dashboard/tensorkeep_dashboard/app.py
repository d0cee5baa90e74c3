"""The frame around every view: styles, navigation, and messages in place of tracebacks."""

import json
from collections.abc import Callable
from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.access import SIGN_OUT
from tensorkeep_dashboard.components import actions, mirrors, url
from tensorkeep_dashboard.components.display import guarded
from tensorkeep_dashboard.components.markup import tag
from tensorkeep_dashboard.components.records import show_first_steps
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.theme import asset, bundle
from tensorkeep_dashboard.views import models
from tensorkeep_dashboard.views.checkpoint import page as checkpoint
from tensorkeep_dashboard.views.predictions import page as predictions
from tensorkeep_dashboard.views.run import page as run
from tensorkeep_dashboard.views.runs import page as runs
from tensorkeep_dashboard.views.samples import page as samples
from tensorkeep_dashboard.views.storage import page as storage


def _with_runs(render: Callable[[Context, list[tk.RunInfo]], None], context: Context) -> None:
    """Draw a view that needs runs, or the first steps while the registry has none."""
    if runs := context.recent_runs(url.get("run")):
        render(context, runs)
    else:
        show_first_steps(context)


def _storage(context: Context) -> None:
    """Removed runs still take space."""
    if (runs := context.recent_runs(url.get("target"))) or context.trashed_runs():
        storage.render(context, runs)
    else:
        show_first_steps(context)


_VIEWS: tuple[tuple[str, str, Callable[[Context], None]], ...] = (
    ("Runs", "format_list_bulleted", runs.render),
    ("Run", "monitoring", partial(_with_runs, run.render)),
    ("Checkpoint", "deployed_code", partial(_with_runs, checkpoint.render)),
    ("Models", "rocket_launch", partial(_with_runs, models.render)),
    ("Predictions", "compare", partial(_with_runs, predictions.render)),
    ("Samples", "photo_library", samples.render),
    ("Storage", "database", _storage),
)


def _frame(sign_out: bool) -> str:
    """The style sheets, the scripts, which run once for each load of the page, and Sign out."""
    views = json.dumps(["", *(name.lower() for name, _, _ in _VIEWS)])
    script = f"if (!window.tensorkeep) {{ window.tensorkeep = {{views: {views}}};\n"
    script += bundle("scripts") + "}"
    form = tag("form.sign-out", tag("button", "Sign out"), method="post", action=f".{SIGN_OUT}")
    button = form if sign_out else ""
    return f"<div><style>{bundle('styles')}</style><script>{script}</script>{button}</div>"


def main(context: Context, *, sign_out: bool = False) -> None:
    st.set_page_config(page_icon=asset("icon.svg"), layout="wide")
    st.logo(asset("logo.svg"), size="large")
    with st.container(key="frame"):
        st.html(_frame(sign_out), unsafe_allow_javascript=True)
    pages = [
        st.Page(
            partial(render, context),
            title=name,
            icon=f":material/{icon}:",
            url_path=name.lower(),
            default=name == "Runs",
        )
        for name, icon, render in _VIEWS
    ]
    page = st.navigation(pages, position="top")
    st.set_page_config(page_title=f"{page.title} · tensorkeep")
    if actions.just_performed():
        context.forget_runs()
    with mirrors.in_step(), guarded():
        page.run()
