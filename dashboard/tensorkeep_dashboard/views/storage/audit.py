"""The audit log."""

import streamlit as st

from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import note, section, table
from tensorkeep_dashboard.components.markup import Tone, chip, concat, muted
from tensorkeep_dashboard.context import Context

_PAGE = 50
_EVENTS = 5000
_TONES: dict[str, Tone] = {"remove": "bad", "slim": "warn", "undelete": "good", "policy": "accent"}


def render(context: Context) -> None:
    events = context.registry.audit(limit=_EVENTS)[::-1]
    with st.container(horizontal=True, vertical_alignment="center"):
        latest = "The latest " if len(events) == _EVENTS else ""
        section(latest + words.counted(len(events), "event"), "Newest first")
        text = url.search(
            "Search", placeholder="Run, action or reason", width=260, label_visibility="collapsed"
        )
    texts = (f"{e.target}@{e.step} {e.action} {e.reason}".casefold() for e in events)
    events = [e for e, said in zip(events, texts, strict=True) if text.casefold() in said]
    shown, pager = url.page("page", len(events), _PAGE)
    rows = (
        [
            muted(words.moment(event.time)),
            chip(event.action, _TONES.get(event.action, "")),
            concat(event.target, None if event.step is None else f"@{event.step}"),
            event.reason,
            muted(event.actor),
        ]
        for event in events[shown]
    )
    table(["Time", "Action", "Target", "Reason", "By"], rows, wrap=[3])
    note(pager)
