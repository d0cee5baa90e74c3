"""The registry's totals and health, above the tabs."""

from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, url, words
from tensorkeep_dashboard.components.display import callout, tiles, title
from tensorkeep_dashboard.components.markup import concat, facts, muted
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.storage import audit, policy, space, trash


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry = context.registry
    trashed, status = registry.trash(), registry.status()
    sizes = ((run.checkpoints, run.size) for run in runs)
    usages = _usage(registry, hash((registry.url, len(trashed), *sizes)))
    total = usages[0]
    with st.container(horizontal=True, vertical_alignment="center"):
        # A server tells a token that is bound to a project nothing of its upkeep.
        health = None if actions.is_bound(context) else facts(_health(status))
        title("Storage and retention", note=health)
        sending = status.mlflow_backlog and actions.button(
            context, "Send the backlog", needs="all projects", icon=":material/sync:"
        )
    saved = tk.format_size(max(total.logical - total.stored, 0))
    tiles(
        {
            "Checkpoints": f"{total.checkpoints:,}",
            "As one file each": tk.format_size(total.logical),
            "Stored": tk.format_size(total.stored),
            "Deduplication saves": concat(space.saving(total), muted(saved)),
            "In the trash": concat(
                tk.format_size(total.trash), muted(words.counted(len(trashed), "item"))
            ),
        }
    )
    with st.container():
        actions.show_outcome()
        if sending:
            actions.perform(partial(_send, registry))
        for failure in status.last_pass.failures if status.last_pass else ():
            callout(f"The last scheduled pass had a failure: {failure}", "bad")
        if status.retention_off:
            off = words.counted(len(status.retention_off), "run")
            callout(
                f"Since a rebuild, retention is off for {off}. Apply a policy to turn it on.",
                "warn",
            )
    tab = url.tabs({"space": "Space", "policy": "Policy", "trash": "Trash", "audit": "Audit log"})
    if tab == "space":
        space.render(usages)
    elif tab == "policy":
        policy.render(context, runs)
    elif tab == "trash":
        trash.render(context, trashed)
    else:
        audit.render(context)


def _send(registry: tk.Registry) -> str:
    report = registry.sync()
    sent = f"Sent {words.counted(report.sent, 'item')} to MLflow"
    return actions.Partly(f"{sent}; {report.left:,} still wait.") if report.left else f"{sent}."


def _health(status: tk.Status) -> dict[str, str]:
    passed = "never"
    if last := status.last_pass:
        done = f"{last.removed:,} removed, {last.slimmed:,} slimmed"
        passed = f"{words.ago(last.finished)}: {done}, {tk.format_size(last.bytes_freed)} freed"
    backlog = f"{status.mlflow_backlog:,} unsent" if status.mlflow_backlog else "empty"
    return {"Last scheduled pass": passed, "MLflow backlog": backlog}


@st.cache_resource(ttl=20, max_entries=2, show_spinner=False)
def _usage(_registry: tk.Registry, version: int) -> list[tk.Usage]:
    """Usage is slow to add up, so it is cached until `version` changes, or for 20 seconds."""
    return _registry.usage()
