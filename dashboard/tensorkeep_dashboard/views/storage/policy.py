"""The policy editor. It previews a draft, and changes nothing until that is applied."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section, show
from tensorkeep_dashboard.components.markup import concat, link, tag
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
_CHANGED = "The plan has changed since you saw it, so nothing was done. This is the new one."


def render(context: Context, runs: Sequence[tk.RunInfo]) -> None:
    if not runs:
        callout("All runs are in the trash, so there is nothing to apply a policy to.")
        return
    targets = [*sorted({f"{run.project}/" for run in runs}), *(run.ref for run in runs)]
    if not url.get("target"):
        st.query_params["target"] = runs[0].ref
    target = url.get("target")
    left, right = st.columns([1, 2.5], gap="large")
    with left:
        selection = url.bind("target", target if target in targets else None, keep=["tab"])
        url.run_box("Run or project", targets, target, selection, format_func=_label)
    if target not in targets:
        with right:
            callout(f"There is no run or project {target}. Choose one from the list.", "bad")
        return
    with left:
        policies = context.registry.policies(target)
        stored = policies.get(target) or policies.get(f"{target.partition('/')[0]}/")
        inherited = " (its project's)" if stored and target not in policies else ""
        note(f"Now: {records.rules(stored) if stored else 'no policy'}{inherited}")
        rules = _editor(stored.to_dict() if stored else {}, of_project=target.endswith("/"))
        if rules and target in policies:
            emptied = dict.fromkeys([*_KEEPING, *_LIMITS], "")
            show(link(url.here(**emptied, page=None), "Preview clearing the policy"))
    with right, guarded():
        if rules or target in policies:
            _preview_and_apply(context, target, tk.Keep(**rules) if rules else None)
        else:
            callout("Give a rule, such as the last 3, to see what it would keep and remove.")


def _label(target: str) -> str:
    return f"{target} (the whole project)" if target.endswith("/") else target


def _editor(stored: dict[str, Any], *, of_project: bool) -> dict[str, Any]:
    """Draw the rules' inputs, and return the draft: the stored rules, as changed by the URL."""
    rules: dict[str, Any] = {}
    for heading, inputs in (("Keep", _KEEPING), ("Limits", _LIMITS)):
        section(heading)
        grid = st.grid(2, min_column_width=110)
        for name, (label, example, hint) in inputs.items():
            if name == "best_runs" and not (of_project or url.get(name)):
                continue
            value = stored.get(name, "")
            text = url.get(name, "; ".join(value) if isinstance(value, list) else str(value))
            grid.text_input(label, placeholder=f"e.g. {example}", help=hint, **url.bind(name, text))
            if text.strip():
                rules[name] = text.strip()
    if "best" in rules:
        rules["best"] = [part for part in rules["best"].split(";") if part.strip()]
    return rules


def _preview_and_apply(context: Context, target: str, keep: tk.Keep | None) -> None:
    """Show what a draft would do. With None, that is to clear the target's policy."""
    registry, changed = context.registry, st.session_state.pop("plan-changed", False)
    with st.spinner("Planning"):
        plan = registry.preview_policy(target, keep)
    shown, now = st.session_state.get("previewed"), (target, keep, _changes(plan))
    st.session_state["previewed"] = now

    def apply() -> str:
        try:
            done = registry.apply_policy(target, keep, expected=plan)
        except tk.PlanChangedError:
            st.session_state["plan-changed"] = True
            st.rerun()
        st.query_params.from_dict({"tab": "policy", "target": target})
        verb = "applied" if keep else "cleared"
        return f"The policy of {target} is {verb}: {_going(done)} in the trash{_slimmed(done)}."

    follows = "" if target.endswith("/") else " It then follows its project's, if there is one."
    with st.container(horizontal=True, vertical_alignment="center"):
        if keep:
            section("Preview", "Nothing changes until you apply it.")
        else:
            section("Preview without the policy", f"Nothing changes until you clear it.{follows}")
        pressed = actions.button(context, "Apply" if keep else "Clear the policy", type="primary")
    actions.note_refusal(context)
    changed |= bool(pressed and shown and shown[:2] == now[:2] and shown != now)
    if pressed or changed:
        effect = f"This moves {_going(plan)} to the trash for 24 hours{_slimmed(plan)}."
        question = (
            f"Apply {records.rules(keep)} to {target}? {effect} It also governs every later save."
            if keep
            else f"Clear the policy of {target}?{follows} {effect}"
        )
        again = tag("p.callout.warn", _CHANGED, role="alert") if changed else None
        label = "Apply the policy" if keep else "Clear it"
        actions.confirm(concat(again, question), label, apply)
    preview.render(plan)


def _changes(plan: tk.Plan) -> list[set[str]]:
    attached = {each.attachment.id for each in plan.attachments}
    return [attached, *({d.checkpoint.id for d in part} for part in (plan.removed, plan.slimmed))]


def _going(plan: tk.Plan) -> str:
    files = f" and {words.counted(len(plan.attachments), 'attachment')}" if plan.attachments else ""
    return words.counted(len(plan.removed), "checkpoint") + files


def _slimmed(plan: tk.Plan) -> str:
    return f", with the optimizer state of {len(plan.slimmed):,} more" if plan.slimmed else ""
