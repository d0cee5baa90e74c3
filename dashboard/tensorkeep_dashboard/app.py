"""The frame around every view: styles, navigation, and messages in place of tracebacks."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files

import streamlit as st

from tensorkeep_dashboard.components.markup import guarded
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views import run, runs
from tensorkeep_dashboard.views.checkpoint import page as checkpoint
from tensorkeep_dashboard.views.samples import page as samples
from tensorkeep_dashboard.views.storage import page as storage

_VIEWS: tuple[tuple[str, str, Callable[[Context], None]], ...] = (
    ("Runs", "format_list_bulleted", runs.render),
    ("Run", "monitoring", run.render),
    ("Checkpoint", "deployed_code", checkpoint.render),
    ("Storage", "database", storage.render),
    ("Samples", "photo_library", samples.render),
)


def main(context: Context) -> None:
    st.set_page_config(page_icon=_asset("icon.svg"), layout="wide")
    st.logo(_asset("logo.svg"), size="large")
    with st.container(key="script"):
        frame = f"<style>{_asset('style.css')}</style><script>{_asset('navigation.js')}</script>"
        st.html(f"<div>{frame}</div>", unsafe_allow_javascript=True)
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
    with guarded():
        page.run()


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")
