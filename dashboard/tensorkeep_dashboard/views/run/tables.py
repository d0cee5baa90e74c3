"""The tables under a run's charts: checkpoints, resumes, config and environment."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, table
from tensorkeep_dashboard.components.markup import concat, link, mono, muted

_CHECKPOINTS = 50
_CHECKPOINT_METRICS = 5
_CONFIG_KEYS = 2000


def checkpoints(registry: tk.Registry, run: tk.RunInfo) -> None:
    policies = registry.policies(run)
    keep = policies.get(run.ref) or policies.get(f"{run.project}/")
    edit = link(
        url.to("storage", tab="policy", target=run.ref), records.rules(keep) if keep else "none"
    )
    section("Checkpoints", concat("Policy: ", edit))
    if not run.checkpoints:
        note("None yet.")
        return
    plan = registry.explain(run)
    for warning in plan.warnings:
        callout(warning, "warn")
    due = [tk.Decision(d.checkpoint, ("due for removal",)) for d in plan.removed]
    decisions = sorted(plan.kept + due, key=lambda d: d.checkpoint.created, reverse=True)
    names = [*dict.fromkeys(name for d in decisions for name in d.checkpoint.metrics)]
    names, others = names[:_CHECKPOINT_METRICS], names[_CHECKPOINT_METRICS:]
    shown, pager = url.page("checkpoints", len(decisions), _CHECKPOINTS)
    rows = (
        [
            concat(
                records.checkpoint_link(saved), " ", records.flags(replace(saved, pinned=False))
            ),
            *(words.number(saved.metrics.get(name)) for name in names),
            tk.format_size(saved.size),
            records.reasons(why),
        ]
        for saved, why in ((d.checkpoint, d.reasons) for d in decisions[shown])
    )
    header = ["Checkpoint", *names, "Size", "Why it is kept"]
    table(header, rows, right=range(1, len(names) + 2), wrap=[len(header) - 1], height=420)
    if pager:
        note(pager)
    if others:
        note(f"Each checkpoint's page has {words.counted(len(others), 'more metric')}.")


def resumes(attempts: Sequence[tk.Attempt]) -> None:
    if len(attempts) < 2:
        return
    section("Resumes")
    rows = []
    for before, attempt in pairwise(attempts):
        changes = records.differences([before.config, attempt.config])
        changed = "\n".join(f"{key}: {old} → {new}" for key, old, new in changes)
        rows.append(
            [
                words.moment(attempt.started),
                muted("no checkpoint")
                if attempt.restored_step is None
                else words.step(attempt.restored_step),
                mono(changed) if changed else muted("none"),
            ]
        )
    table(["Time", "From step", "Config changes"], rows, wrap=[2], height=260)


def keys(heading: str, values: dict[Any, Any]) -> None:
    pairs = list(tk.flatten_config(values).items())
    cut = f"The first {_CONFIG_KEYS:,} keys" if len(pairs) > _CONFIG_KEYS else None
    section(heading, cut if pairs else "None was given.")
    if pairs:
        rows = ([key, mono(words.clipped(value))] for key, value in pairs[:_CONFIG_KEYS])
        table(["Key", "Value"], rows, wrap=[0, 1], height=420)
