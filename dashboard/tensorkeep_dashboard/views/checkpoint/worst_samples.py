"""The samples on which a classifier had the highest loss."""

from pathlib import PurePath
from typing import Any

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url, words
from tensorkeep_dashboard.components.display import note, section, show, table
from tensorkeep_dashboard.components.markup import Html, chip, link, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import scored_file

_PER_PAGE = 12


def render(context: Context, checkpoint: tk.Checkpoint, evaluation: tk.Evaluation) -> None:
    worst, labels = evaluation.details["worst"], evaluation.details["labels"]
    name = PurePath(evaluation.details["data"]).name
    section("Worst-scored samples", f"True → predicted, in {name}")
    found = scored_file.find(context, checkpoint, evaluation)
    shown, pager = url.page("worst", len(worst), _PER_PAGE)
    if found is None:
        rows = (
            [w["index"], labels[w["label"]], labels[w["predicted"]], words.number(w["loss"])]
            for w in worst[shown]
        )
        table(["Sample", "True", "Predicted", "Loss"], rows, right=[3], wrap=[1, 2])
    else:
        width = 7 if max(map(len, labels)) < 12 else 11
        with found.source.open() as file:
            cards = (_card(found, file, entry, labels) for entry in worst[shown])
            show(tag("div.cards", *cards, style=f"--card:{width}rem"))
    if pager:
        note(pager)


def _card(
    found: scored_file.ScoredFile, file: tk.Inspector, entry: dict[str, Any], labels: list[str]
) -> Html:
    image, thumbnail = found.fields(file, entry["index"]).get(found.input), None
    if image and "image" in image.views:
        thumbnail = pictures.draw(image, pictures.Look.of(image), height=120, thumbnail=True).html
    true, predicted = entry["label"], entry["predicted"]
    answer = chip(labels[predicted], "good" if true == predicted else "bad")
    return link(
        found.address(entry["index"]),
        thumbnail,
        tag("div", labels[true], " → ", answer),
        tag("div.note", f"loss {words.number(entry['loss'])}"),
        style="card",
        title=f"Sample {entry['index']:,}",
    )
