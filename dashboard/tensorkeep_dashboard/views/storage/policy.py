"""The policy editor. It previews a draft, and changes nothing until that is applied."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.storage import preview

# For each rule: its label, an example, and what it does.
_KEEPING = {
    "last": ("Last", "3", "The checkpoints saved last."),
    "every": ("Every … steps", "1000", "The first checkpoint in each span of this many steps."),
    "best": ("Best by", "val_loss:min", "A metric and min or max. Separate several with ;"),
    "top": ("Top", "1", "How many of the best to keep for each metric."),
    "daily": ("Daily", "7", "The newest of each of the last days that have one."),
    "weekly": ("Weekly", "4", "The newest of each of the last weeks that have one."),
    "within": ("Within", "2d", "All within this time of the run's newest."),
}
_LIMITS = {
    "optimizer_last": ("Optimizer state of last", "2", "Older checkpoints lose that state."),
    "idle": ("Idle after", "30d", "A run that is idle for this long keeps only its best."),
    "max_bytes": ("At most", "200GB", "Removes the oldest until it fits, not the latest or best."),
    "best_runs": ("Best runs", "3", "A project's other finished runs lose their checkpoints."),
    "samples_last": ("Attachments of last", "5", "Of each name. Those at a kept step stay too."),
}


def render(context: Context, runs: Sequence[tk.RunInfo]) -> None:
    projects = sorted({f"{run.project}/" for run in runs})
    left, right = st.columns([1, 2.5], gap="large")
    with left:
        target = url.select(
            "Run or project",
            "target",
            [*(run.ref for run in runs), *projects],
            text=lambda name: f"{name} (the whole project)" if name.endswith("/") else name,
            keep=["tab"],
        )
        st.query_params.setdefault("target", target)
        policies = context.registry.policies(target)
        stored = policies.get(target) or policies.get(f"{target.partition('/')[0]}/")
        inherited = " (its project's)" if stored and target not in policies else ""
        note(f"Now: {records.rules(stored) if stored else 'no policy'}{inherited}")
        rules = _editor(stored.to_dict() if stored else {}, of_project=target.endswith("/"))
        clearing = target in policies and actions.button(
            context, "Clear the policy", type="tertiary"
        )

    def clear() -> str:
        context.registry.set_policy(target, None)
        st.query_params.from_dict({"tab": "policy", "target": target})
        return f"{target} has no policy of its own now."

    if clearing:
        after = "Its project's policy, if there is one, then applies to it."
        question = f"Clear the policy of {target}? {'' if target.endswith('/') else after}"
        actions.confirm(question, "Clear it", clear)
    with right, guarded():
        if not rules:
            callout("Give a rule, such as the last 3, to see what it would keep and remove.")
            return
        exempt = {name for name in policies if target.endswith("/") and name != target}
        _preview_and_apply(context, target, tk.Keep(**rules), exempt)


def _editor(stored: dict[str, Any], *, of_project: bool) -> dict[str, Any]:
    """Draw the rules' inputs, and return the draft: the stored rules, as changed by the URL."""
    rules: dict[str, Any] = {}
    for heading, inputs in (("Keep", _KEEPING), ("Limits", _LIMITS)):
        section(heading)
        grid = st.grid(2, min_column_width=110)
        for name, (label, example, hint) in inputs.items():
            if name == "best_runs" and not of_project:
                continue
            value = stored.get(name, "")
            text = url.get(name, "; ".join(value) if isinstance(value, list) else str(value))
            grid.text_input(label, placeholder=f"e.g. {example}", help=hint, **url.bind(name, text))
            if text.strip():
                rules[name] = text.strip()
    if "best" in rules:
        rules["best"] = [part for part in rules["best"].split(";") if part.strip()]
    return rules


def _preview_and_apply(context: Context, target: str, keep: tk.Keep, exempt: set[str]) -> None:
    """Show what a draft would do. `exempt` are a project's runs with policies of their own."""
    registry = context.registry
    whole = registry.prune(target, keep=keep, dry_run=True)

    def governed(decisions: list[tk.Decision]) -> list[tk.Decision]:
        return [d for d in decisions if records.run_of(d.checkpoint) not in exempt]

    plan = replace(
        whole,
        kept=governed(whole.kept),
        removed=governed(whole.removed),
        slimmed=governed(whole.slimmed),
    )
    changed = sorted({records.run_of(d.checkpoint) for d in plan.removed + plan.slimmed})
    if len(plan.removed + plan.slimmed) < len(whole.removed + whole.slimmed):
        freed = (registry.prune(run, keep=keep, dry_run=True).bytes_freed for run in changed)
        plan = replace(plan, bytes_freed=sum(freed))

    def apply() -> str:
        registry.set_policy(target, keep)
        done = [registry.prune(each) for each in (changed if exempt else [target])]
        removed = words.counted(sum(len(each.removed) for each in done), "checkpoint")
        slimmed = sum(len(each.slimmed) for each in done)
        return f"The policy of {target} is applied: {removed} in the trash, {slimmed:,} slimmed."

    with st.container(horizontal=True, vertical_alignment="center"):
        section("Preview", "Nothing changes until you apply it.")
        if actions.button(context, "Apply", type="primary"):
            question = (
                f"Apply {records.rules(keep)} to {target}? As of now, this moves"
                f" {words.counted(len(plan.removed), 'checkpoint')} to the trash for 24 hours and"
                f" slims {len(plan.slimmed):,}. It also governs every later save."
            )
            actions.confirm(question, "Apply the policy", apply)
    if exempt:
        inexact = " The size limit will not count them, so less may go." if keep.max_bytes else ""
        callout(
            f"Left out, having a policy of their own: {words.counted(len(exempt), 'run')}.{inexact}"
        )
    preview.render(plan)
