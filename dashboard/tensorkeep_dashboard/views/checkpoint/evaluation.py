"""Evaluation results: the scores, and the details of a classifier or a segmentation."""

import shlex

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import words
from tensorkeep_dashboard.components.display import callout, guarded, note, section
from tensorkeep_dashboard.components.markup import Tone, chip, facts
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import confusion, segmentation, worst_samples

_TONES: dict[str, Tone] = {"running": "accent", "done": "good", "failed": "bad"}


def render(context: Context, checkpoint: tk.Checkpoint) -> None:
    evaluations = context.registry.evaluations(checkpoint)
    if not evaluations:
        note("Not evaluated yet. To score it against classes or masks:")
        command = "--model my.module:build --data test.h5 --input image --label label"
        st.code(f"tensorkeep eval {shlex.quote(checkpoint.ref)} {command}", "bash", wrap_lines=True)
    for evaluation in evaluations:
        details, metrics = evaluation.details, evaluation.metrics
        if "worst_cases" in details:  # Its figures by class have a table of their own.
            metrics = {name: value for name, value in metrics.items() if name.count("/") < 2}
        state = chip(evaluation.status, _TONES[evaluation.status])
        about = {"scored": words.ago(evaluation.time), "status": state}
        section(evaluation.name, facts(about | words.numbers(metrics)))
        if evaluation.error:
            callout(evaluation.error, "bad")
        if "worst_cases" in details:
            with st.container(width=720), guarded():
                segmentation.by_class(details)
            with guarded():
                segmentation.worst_cases(context, checkpoint, evaluation)
        elif "confusion" in details:
            left, right = st.columns(2, gap="medium")
            with left, guarded():
                confusion.render(details["confusion"], details["labels"])
            if details.get("worst"):
                with right, guarded():
                    worst_samples.render(context, checkpoint, evaluation)
