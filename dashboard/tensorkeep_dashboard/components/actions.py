"""Buttons that change the registry. In a read-only dashboard they are all disabled."""

from collections.abc import Callable
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components.display import callout, guarded, show
from tensorkeep_dashboard.context import Context

Action = Callable[[], str]
"""Makes a change, and returns a sentence that says what was done."""


def button(context: Context, label: str, **style: Any) -> bool:
    hint = "This dashboard is read-only." if context.read_only else None
    pressed = st.button(label, disabled=context.read_only, help=hint, **style)
    return pressed and not context.read_only


def perform(action: Action) -> None:
    """Make the change, and draw the page again, on which `show_outcome` reports it."""
    with guarded():
        with st.spinner("Working"):
            st.session_state["outcome"] = action()
        st.rerun()


def show_outcome() -> None:
    with st.container():
        if outcome := st.session_state.pop("outcome", None):
            callout(outcome, "good")


@st.dialog("Please confirm")
def confirm(question: str, label: str, action: Action) -> None:
    show(question)
    with st.container(horizontal=True, horizontal_alignment="right"):
        cancelled, confirmed = st.button("Cancel"), st.button(label, type="primary")
    if confirmed:
        perform(action)
    elif cancelled:
        st.rerun()


def undelete(registry: tk.Registry, checkpoint: tk.Checkpoint) -> str:
    return f"{registry.undelete(checkpoint)} is back. Pin it if its policy would remove it again."
