"""The trash, and the audit log."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show, table
from tensorkeep_dashboard.components.markup import Tone, chip, concat, muted, tag
from tensorkeep_dashboard.context import Context

_TRASH_PAGE = 15
_AUDIT_PAGE = 50
_AUDIT_EVENTS = 5000
_TONES: dict[str, Tone] = {"remove": "bad", "slim": "warn", "undelete": "good", "policy": "accent"}


def trash(context: Context, items: list[tk.Trashed]) -> None:
    if not items:
        callout("The trash is empty. What is removed waits here for 24 hours.")
        return

    def empty() -> str:
        freed = context.registry.gc(empty_trash=True).bytes_freed
        return f"The trash was emptied, which freed {tk.format_size(freed)}."

    with st.container(horizontal=True, vertical_alignment="center"):
        section(words.counted(len(items), "item"), "Newest first")
        text = url.search("Run", placeholder="Run", width=220, label_visibility="collapsed")
        if actions.button(
            context, "Empty the trash", needs="direct", icon=":material/delete_forever:"
        ):
            question = "Delete everything in the trash for good? This cannot be undone."
            actions.confirm(question, "Delete it all", empty)
    items = [item for item in items if text.casefold() in str(item.checkpoint).casefold()]
    items.sort(key=lambda item: (item.removed, item.checkpoint.created), reverse=True)
    shown, pager = url.page("page", len(items), _TRASH_PAGE)
    with st.container(gap=None, key="trash"):
        for item in items[shown]:
            saved = item.checkpoint
            key = f"{saved.id}-{item.part}"
            with st.container(horizontal=True, vertical_alignment="center", key=f"trashed-{key}"):
                _describe(item)
                if actions.button(context, "Undelete", key=f"undelete-{key}"):
                    actions.perform(partial(actions.undelete, context.registry, saved))
    note(pager)


def _describe(item: tk.Trashed) -> None:
    saved = item.checkpoint
    left = (item.expires - datetime.now(UTC)).total_seconds()
    ends = f"{words.duration(left)} left" if left > 0 else "expired"
    part = chip("optimizer state", "warn") if item.part == "optimizer" else None
    name: Any = records.checkpoint_link(saved, str(saved))
    if item.attachment is not None:
        name, part = f"{item.attachment} of {records.run_of(saved)}", chip("attachment", "warn")
    show(
        tag(
            "div.entry",
            tag("div", name, " ", part),
            tag("div", item.reason),
            tag("div", records.when(item.removed), muted(f" · {ends}")),
        )
    )


def audit(context: Context) -> None:
    events = context.registry.audit(limit=_AUDIT_EVENTS)[::-1]
    with st.container(horizontal=True, vertical_alignment="center"):
        latest = "The latest " if len(events) == _AUDIT_EVENTS else ""
        section(latest + words.counted(len(events), "event"), "Newest first")
        text = url.search(
            "Search", placeholder="Run, action or reason", width=260, label_visibility="collapsed"
        )
    events = [
        e for e in events if text.casefold() in f"{e.target} {e.action} {e.reason}".casefold()
    ]
    shown, pager = url.page("page", len(events), _AUDIT_PAGE)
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
