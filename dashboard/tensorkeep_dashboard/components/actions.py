"""Buttons that change the registry. One that may not be used is disabled, and says why."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components.display import callout, guarded, note, show
from tensorkeep_dashboard.context import Context

Action = Callable[[], str]
"""Makes a change, and returns a sentence that says what was done."""
Need = Literal["read", "evaluate", "train", "manage", "all projects", "direct"]
"""A token's scope; a `manage` token that is bound to no project; or a connection with no server."""


class Partly(str):
    """What an action returns when it left something undone. It is shown as a warning."""

    __slots__ = ()


@lru_cache(maxsize=8)
def _permissions(registry: tk.Registry) -> tk.Permissions:
    """A token never changes its scope, so the server is asked once."""
    return registry.permissions()


def is_bound(context: Context) -> bool:
    """Whether the token reaches only one project."""
    with suppress(tk.TensorkeepError):
        return _permissions(context.registry).project is not None
    return False


def refusal(context: Context, needs: Need = "manage") -> str | None:
    """Why this dashboard may not make such a change; None if it may."""
    if context.read_only:
        return "This dashboard is read-only."
    try:
        has = _permissions(context.registry)
    except tk.TensorkeepError:
        return "The server did not say what this dashboard's token may do. It may be too old."
    if needs == "direct":
        return None if has.direct else "A server never allows this. Connect directly to do it."
    scope = "manage" if needs == "all projects" else needs
    if not has.allows(scope):
        return f"This needs a token with the scope {scope}, and this dashboard's has {has.scope}."
    if needs == "all projects" and has.project:
        return "This concerns all projects, and this dashboard's token is bound to one."
    return None


def button(context: Context, label: str, *, needs: Need = "manage", **style: Any) -> bool:
    why = refusal(context, needs)
    style["help"] = why or style.get("help")
    style["disabled"] = bool(why or style.get("disabled"))
    return st.button(label, **style) and not style["disabled"]


def note_refusal(context: Context, needs: Need = "manage") -> None:
    """Say in the page why buttons are disabled, since a touch screen shows no tooltip."""
    if why := refusal(context, needs):
        note(why)


def perform(action: Action) -> None:
    """Make the change, and draw the page again, on which `show_outcome` reports it."""
    with guarded():
        with st.spinner("Working"):
            st.session_state["outcome"] = action()
        st.rerun()


def just_performed() -> bool:
    return "outcome" in st.session_state


def show_outcome() -> None:
    with st.container():
        if outcome := st.session_state.pop("outcome", None):
            callout(outcome, "warn" if isinstance(outcome, Partly) else "good")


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
