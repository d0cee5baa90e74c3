"""A classifier's confusion matrix, or its commonest confusions if it has many classes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorkeep_dashboard.components.display import note, section, show, table
from tensorkeep_dashboard.components.markup import Html, muted, tag

_MATRIX_CLASSES = 25
_CONFUSIONS = 20
_SHORT_NAME = 6


def render(confusion: list[list[int]], labels: Sequence[str]) -> None:
    if not confusion:
        section("Confusion matrix")
        note(f"None is recorded for {len(labels):,} classes.")
    elif len(labels) > _MATRIX_CLASSES:
        _commonest(np.array(confusion), labels)
    else:
        _matrix(np.array(confusion), labels)


def _commonest(counts: NDArray[np.int64], labels: Sequence[str]) -> None:
    np.fill_diagonal(counts, 0)
    pairs = np.argwhere(counts)
    first = pairs[np.argsort(-counts[counts > 0], kind="stable")[:_CONFUSIONS]]
    section("Commonest confusions", f"{len(first)} of {len(pairs):,}, in {len(labels):,} classes")
    rows = ([labels[a], labels[b], f"{counts[a, b]:,}"] for a, b in first)
    table(["True", "Predicted", "Samples"], rows, right=[2], wrap=[0, 1])


def _matrix(counts: NDArray[np.int64], labels: Sequence[str]) -> None:
    """Long names are spelled out beside the rows, and their numbers head the columns."""
    numbered = max(map(len, labels)) > _SHORT_NAME

    def cell(true: int, predicted: int) -> Html:
        count = counts[true, predicted]
        share = 0.18 + 0.42 * count / counts[true].sum() if count else 0
        style = f"--tone:var({'--accent' if true == predicted else '--bad'});--share:{share:.0%}"
        return tag("td", count or None, style=style, title=f"{labels[true]} as {labels[predicted]}")

    def line(true: int) -> Html:
        name = tag("div", tag("span", labels[true]), muted(true) if numbered else None)
        return tag("tr", tag("th", name, scope="row"), *(cell(true, b) for b in range(len(labels))))

    top = (
        tag("th", number if numbered else label, scope="col", title=label)
        for number, label in enumerate(labels)
    )
    columns = "predicted ones, by number" if numbered else "predicted ones"
    section("Confusion matrix", f"Rows are true classes, columns {columns}.")
    body = map(line, range(len(labels)))
    show(tag("div.matrix", tag("table", tag("tr", tag("th"), *top), *body)))
