"""Evaluation results: scores, the confusion matrix and the worst-scored samples."""

import posixpath
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section, show, table
from tensorkeep_dashboard.components.markup import Html, Tone, chip, facts, link, tag
from tensorkeep_dashboard.components.pictures import sample_fields
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.samples import picture, sources

_MATRIX_CLASSES = 25
_WORST = 12
_TONES: dict[str, Tone] = {"running": "accent", "done": "good", "failed": "bad"}


def render(context: Context, checkpoint: tk.Checkpoint) -> None:
    evaluations = context.registry.evaluations(checkpoint)
    if not evaluations:
        note("Not evaluated yet. To score it as a classifier:")
        command = "--model my.module:build --data test.h5 --input image --label label"
        st.code(f"tensorkeep eval {shlex.quote(checkpoint.ref)} {command}", "bash", wrap_lines=True)
    for evaluation in evaluations:
        state = chip(evaluation.status, _TONES[evaluation.status])
        about = {"scored": words.ago(evaluation.time), "status": state}
        section(evaluation.name, facts(about | words.numbers(evaluation.metrics)))
        if evaluation.error:
            callout(evaluation.error, "bad")
        details = evaluation.details
        left, right = st.columns([1, 1.3], gap="medium")
        if details.get("confusion"):
            with left, guarded():
                _confusion(np.array(details["confusion"]), details["labels"])
        if details.get("worst"):
            with right, guarded():
                _worst(context, checkpoint, details)


def _confusion(counts: Any, labels: Sequence[str]) -> None:
    if len(labels) > _MATRIX_CLASSES:
        section("Commonest confusions", f"of {len(labels):,} classes")
        wrong = counts * ~np.eye(len(counts), dtype=bool)
        pairs = zip(*np.unravel_index(np.argsort(-wrong, axis=None)[:20], wrong.shape), strict=True)
        rows = ([labels[a], labels[b], f"{wrong[a, b]:,}"] for a, b in pairs if wrong[a, b])
        table(["True", "Predicted", "Samples"], rows, right=[2])
        return

    def cell(true: int, predicted: int) -> Html:
        count = counts[true, predicted]
        share = 0.18 + 0.42 * count / counts[true].sum() if count else 0
        style = f"--tone:var({'--accent' if true == predicted else '--bad'});--share:{share:.0%}"
        return tag("td", count or None, style=style, title=f"{labels[true]} as {labels[predicted]}")

    classes = range(len(labels))
    lines = (tag("tr", tag("th", labels[a]), *(cell(a, b) for b in classes)) for a in classes)
    top = tag("tr", tag("th"), *(tag("th", label) for label in labels))
    section("Confusion matrix", "Rows are true classes, columns predicted ones.")
    show(tag("div.matrix", tag("table", top, *lines)))


def _worst(context: Context, checkpoint: tk.Checkpoint, details: dict[str, Any]) -> None:
    worst, labels = details["worst"][:_WORST], details["labels"]
    data = Path(details["data"])
    found = sources.find(context, data, records.run_of(checkpoint))
    section("Worst-scored samples", f"True → predicted, in {data.name}")
    if found is None:
        rows = (
            [w["index"], labels[w["label"]], labels[w["predicted"]], words.number(w["loss"])]
            for w in worst
        )
        table(["Sample", "True", "Predicted", "Loss"], rows, right=[3])
        note("To see them, attach that file to the run, or put it under a --data folder.")
        return
    key, source = found
    # An input such as /val/image names one split of the file.
    field = details["input"]
    group, field = posixpath.split(field) if field.startswith("/") else ("/", field)
    cards = []
    with source.open() as file:
        for entry in worst:
            image = sample_fields(file, file.sample(entry["index"], group)).get(field)
            thumbnail = None
            if image and "image" in image.views:
                thumbnail = picture.draw(image, {}, picture.Look(), height=120, thumbnail=True)
            tone: Tone = "good" if entry["label"] == entry["predicted"] else "bad"
            predicted = chip(labels[entry["predicted"]], tone)
            cards.append(
                link(
                    url.to("samples", file=key, view="sample", group=group, sample=entry["index"]),
                    thumbnail,
                    tag("div", labels[entry["label"]], " → ", predicted),
                    tag("div.note", f"loss {words.number(entry['loss'])}"),
                    style="card",
                )
            )
    show(tag("div.cards", *cards, style="--card:7rem"))
