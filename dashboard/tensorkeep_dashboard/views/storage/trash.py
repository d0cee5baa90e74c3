"""The trash: removed runs, checkpoints, optimizer states and attachments."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show
from tensorkeep_dashboard.components.markup import Html, chip, concat, muted, tag
from tensorkeep_dashboard.context import Context

_PAGE = 15
_NAMED = 5

_Entry = tk.Trashed | tk.TrashedRun


def render(context: Context, items: Sequence[tk.Trashed]) -> None:
    runs = {run.ref: run for run in context.registry.trashed_runs()}
    # Nothing of a removed run comes back without it, so its row stands for all of that.
    inside = Counter(records.run_of(item.checkpoint) for item in items)
    own = [item for item in items if records.run_of(item.checkpoint) not in runs]
    entries: list[_Entry] = [*own, *runs.values()]
    entries = sorted(entries, key=lambda entry: entry.removed)[::-1]
    if not entries:
        callout("The trash is empty. What is removed waits here for 24 hours.")
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        section(words.counted(len(entries), "removal"), "Newest first")
        text = url.search("Run", placeholder="Run", width=220, label_visibility="collapsed")
        icon = ":material/delete_forever:"
        if actions.button(context, "Empty the trash", needs="direct", icon=icon):
            question = "Delete everything in the trash for good? This cannot be undone."
            actions.confirm(question, "Delete it all", partial(empty, context.registry))
    actions.note_refusal(context)
    if not context.read_only and actions.refusal(context, "direct"):
        note(
            "A server never empties its trash on request. Its scheduler frees what has expired, and"
            " tensorkeep gc --empty-trash frees all of it over a direct connection."
        )
    entries = [entry for entry in entries if text.casefold() in _name(entry).casefold()]
    if not entries:
        note(f"Nothing in the trash is named like {text}.")
    shown, pager = url.page("page", len(entries), _PAGE)
    with st.container(gap=None, key="trash"):
        for entry in entries[shown]:
            _row(context, entry, inside)
    note(pager)


def _name(entry: _Entry) -> str:
    if isinstance(entry, tk.TrashedRun):
        return entry.ref
    saved = entry.checkpoint
    if entry.attachment is None:
        return str(saved)
    # One without a step reads as step 0, so that is not shown.
    step = f", step {saved.step:,}" if saved.step else ""
    return f"{entry.attachment} of {records.run_of(saved)}{step}"


def _row(context: Context, entry: _Entry, inside: Counter[str]) -> None:
    registry = context.registry
    if isinstance(entry, tk.TrashedRun):
        key, name = entry.ref.encode().hex(), concat(entry.ref, " ", chip("run", "bad"))
        why, undelete = _contents(entry, inside[entry.ref]), partial(_undelete_run, registry, entry)
    else:
        key, name = f"{entry.checkpoint.id}-{entry.part}", _item(entry)
        why, undelete = entry.reason, partial(_undelete, registry, entry)
    left = (entry.expires - datetime.now(UTC)).total_seconds()
    ends = f"{words.duration(left)} left" if left > 0 else "expired"
    times = concat(records.when(entry.removed), muted(f" · {ends}"))
    with st.container(horizontal=True, vertical_alignment="center", key=f"trashed-{key}"):
        show(tag("div.entry", tag("div", name), tag("div", why), tag("div", times)))
        if actions.button(context, "Undelete", key=f"undelete-{key}"):
            actions.perform(undelete)


def _item(item: tk.Trashed) -> Html:
    if item.attachment is not None:
        return concat(_name(item), " ", chip("attachment", "warn"))
    part = chip("optimizer state", "warn") if item.part == "optimizer" else None
    return concat(records.checkpoint_link(item.checkpoint, _name(item)), " ", part)


def _contents(run: tk.TrashedRun, items: int) -> str:
    others = items - run.checkpoints
    more = f" and {words.counted(others, 'other item')}" if others > 0 else ""
    return f"with its metrics, {words.counted(run.checkpoints, 'checkpoint')}{more}"


def _undelete(registry: tk.Registry, item: tk.Trashed) -> str:
    if item.attachment is None:
        return actions.undelete(registry, item.checkpoint)
    registry.undelete(item.checkpoint)
    return f"{_name(item)} is back."


def _undelete_run(registry: tk.Registry, run: tk.TrashedRun) -> str:
    return f"The run {registry.undelete_run(run).ref} is back."


def empty(registry: tk.Registry) -> str:
    """Free the whole trash, and say what stayed."""
    report = registry.gc(empty_trash=True)
    freed = tk.format_size(report.bytes_freed)
    if not report.stayed:
        return f"The trash was emptied, which freed {freed}."
    by_reason = defaultdict(list)
    for each in report.stayed:
        by_reason["; ".join(each.reasons)].append(str(each.checkpoint))
    stayed, gone = words.counted(len(report.stayed), "item"), f"{report.emptied:,}"
    lines = [f"{stayed} stayed, and {gone} left the trash, which freed {freed}."]
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else ""
        lines.append(f"{', '.join(names[:_NAMED])}{more}: {reason}.")
    return actions.Partly("\n".join(lines))
