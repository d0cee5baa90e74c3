"""The buttons that pin, promote, remove and undelete a checkpoint."""

from functools import partial

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions
from tensorkeep_dashboard.components.display import guarded, note, show
from tensorkeep_dashboard.context import Context


def render(context: Context, checkpoint: tk.Checkpoint, *, in_trash: bool) -> None:
    """`in_trash` says that the trash holds it, or its optimizer's state."""
    with st.container(horizontal=True):
        if in_trash and actions.button(context, "Undelete", icon=":material/restore_from_trash:"):
            actions.perform(partial(actions.undelete, context.registry, checkpoint))
        if not checkpoint.trashed:
            _buttons(context, checkpoint)
    actions.note_refusal(context)


def _buttons(context: Context, checkpoint: tk.Checkpoint) -> None:
    registry = context.registry

    def pin() -> str:
        return f"{registry.pin(checkpoint)} is pinned. No policy will remove it."

    def unpin() -> str:
        return f"{registry.unpin(checkpoint)} is no longer pinned."

    def remove() -> str:
        return f"{registry.remove(checkpoint)} is in the trash."

    if checkpoint.pinned:
        if actions.button(context, "Unpin", icon=":material/keep_off:"):
            question = f"Unpin {checkpoint}? Its policy may then remove it."
            actions.confirm(question, "Unpin it", unpin)
    elif actions.button(context, "Pin", icon=":material/keep:"):
        actions.perform(pin)
    if actions.button(context, "Promote", icon=":material/rocket_launch:"):
        with guarded():
            entries = [tensor.entry for tensor in registry.tensors(checkpoint) if tensor.entry]
            _promote(registry, checkpoint, list(dict.fromkeys(entries)))
    if actions.button(context, "Remove", icon=":material/delete:"):
        question = f"Remove {checkpoint}? It stays in the trash for 24 hours, then it is gone."
        actions.confirm(question, "Move it to the trash", remove)


@st.dialog("Promote")
def _promote(registry: tk.Registry, checkpoint: tk.Checkpoint, entries: list[str]) -> None:
    show(f"{checkpoint} becomes a version in MLflow's Model Registry, which also protects it.")
    with st.form("promote", border=False):
        name = st.text_input("Model name", checkpoint.run).strip()
        alias = st.text_input("Alias", placeholder="Optional, such as champion").strip()
        note("If another version has that alias, it moves to this one.")
        key = None
        if len(entries) > 1:
            key = st.selectbox("Weights (key)", entries, index=None, placeholder="The main model's")
        model = st.text_input("Builder (model)", placeholder="Optional, such as nets:build").strip()
        note("A function that builds the model, so that MLflow can serve it. Only MLflow runs it.")
        submitted = st.form_submit_button("Promote it", type="primary")

    def promote() -> str:
        made = registry.promote(checkpoint, name, alias=alias or None, key=key, model=model or None)
        return f"{checkpoint} is now models:/{made.name}/{made.version}."

    if submitted:
        actions.perform(promote)
