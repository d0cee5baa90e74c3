"""Puts markup on the page: titles, notes, callouts, tiles and tables.

Streamlit reads its own labels, captions and alerts as Markdown, so a user's names and values are
shown with these functions and never passed to those.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components.markup import Html, Tone, definitions, tag

logger = logging.getLogger(__name__)


def show(*parts: object) -> None:
    # A lone surrogate, as in a file name that is not UTF-8, cannot be sent to the browser.
    st.html(tag("div", *parts).encode(errors="replace").decode())


def title(text: object, *chips: Html | None, note: object = None) -> None:
    show(tag("div.title", tag("h1", text), *chips, tag("div.note", note) if note else None))


def section(text: object, note: object = None) -> None:
    show(tag("div.section", tag("h2", text), tag("div.note", note)))


def note(*parts: object) -> None:
    show(tag("div.note", *parts))


def callout(text: object, tone: Tone = "") -> None:
    show(tag(f"div.callout.{tone}", text, role="alert" if tone == "bad" else "status"))


def tiles(values: Mapping[str, object]) -> None:
    show(definitions("tiles", values))


def table(
    header: Sequence[object],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[int] = (),
    wrap: Collection[int] = (),
    height: int | None = None,
) -> None:
    """`right` and `wrap` are the positions of the columns that align right and that wrap."""
    styles = ["right" if i in right else "wrap" if i in wrap else "" for i in range(len(header))]

    def line(cell: str, values: Sequence[object]) -> Html:
        return tag("tr", *(tag(f"{cell}.{s}", v) for s, v in zip(styles, values, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    content = tag("table", tag("thead", line("th", header)), body)
    show(tag("div.table", content, style=height and f"max-height:{height}px"))


@contextmanager
def guarded() -> Iterator[None]:
    """Shows a failure as a message in place, and lets the rest of the page be drawn."""
    try:
        yield
    except tk.TensorkeepError as error:
        callout(error, "bad")
    except Exception:
        logger.exception("A part of the dashboard failed")
        callout("This part could not be drawn. The dashboard's log has the details.", "bad")
