"""The dashboard's HTML. Whatever is not `Html` is escaped, so users' text stays text.

Streamlit reads labels, captions and alerts as Markdown: no name or value is ever passed to those.
"""

import html
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import streamlit as st

import tensorkeep as tk

logger = logging.getLogger(__name__)

Tone = Literal["", "accent", "good", "warn", "bad"]


class Html(str):
    """Text that is markup already."""

    __slots__ = ()


def concat(*parts: object) -> Html:
    """The parts one after another, without those that are None."""
    return Html("".join(_escape(part) for part in parts if part is not None))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`tag("td.right", 1, aria_label="one")`: an element, its classes, children and attributes."""
    element, *classes = name.split(".")
    attributes = {"class": " ".join(classes).strip() or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if element == "img" else f"</{element}>"
    return Html(f"<{element}{written}>{concat(*children)}{end}")


def _escape(part: object) -> str:
    return part if isinstance(part, Html) else html.escape(str(part))


def show(*parts: object) -> None:
    # A lone surrogate, as in a file name that is not UTF-8, would break the message.
    st.html(tag("div", *parts).encode(errors="replace").decode())


def link(href: str, *children: object, style: str = "", **attributes: object) -> Html:
    return tag(f"a.{style}", *children, href=href, data_link="", **attributes)


def muted(text: object) -> Html:
    return tag("span.muted", text)


def mono(text: object) -> Html:
    return tag("span.mono", text)


def chip(text: object, tone: Tone = "") -> Html:
    return tag(f"span.chip.{tone}", text)


def bar(fraction: float) -> Html:
    return tag("span.bar", tag("span", style=f"width:{fraction:.1%}"))


def title(text: object, *chips: Html | None, note: object = None) -> None:
    show(tag("div.title", tag("h1", text), *chips, tag("div.note", note) if note else None))


def section(text: object, note: object = None) -> None:
    show(tag("div.section", tag("h2", text), tag("div.note", note)))


def note(*parts: object) -> None:
    show(tag("div.note", *parts))


def callout(text: object, tone: Tone = "") -> None:
    show(tag(f"div.callout.{tone}", text, role="alert" if tone == "bad" else "status"))


def tiles(values: Mapping[str, object]) -> None:
    show(_pairs("tiles", values))


def facts(values: Mapping[str, object], *, stacked: bool = False) -> Html:
    return _pairs("facts.stacked" if stacked else "facts", values)


def _pairs(style: str, values: Mapping[str, object]) -> Html:
    pairs = (tag("div", tag("dt", k), tag("dd", v)) for k, v in values.items() if v is not None)
    return tag(f"dl.{style}", *pairs)


def table(
    header: Sequence[object],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[int] = (),
    wrap: Collection[int] = (),
    height: int | None = None,
) -> None:
    """`right` and `wrap` number the columns that are aligned right and that may break lines."""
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
