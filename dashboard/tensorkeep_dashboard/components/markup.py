"""Builds HTML. Whatever is not `Html` already is escaped, so a user's text stays text."""

import html
import json
from collections.abc import Iterable, Mapping
from typing import Literal, Self

Tone = Literal["", "accent", "good", "warn", "bad"]


class Html(str):
    """Text that is markup already."""

    __slots__ = ()


class Change(str):
    """An address that differs from the page's own in the parameters `names`.

    A link to it changes only those, so it keeps what the user has chosen since it was drawn.
    """

    names: list[str]

    def __new__(cls, address: str, names: Iterable[str] = ()) -> Self:
        change = super().__new__(cls, address)
        change.names = list(names)
        return change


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


def link(href: str, *children: object, style: str = "", **attributes: object) -> Html:
    """A link that `assets/scripts/navigation.js` follows without loading the page again."""
    changed = json.dumps(href.names) if isinstance(href, Change) else ""
    return tag(f"a.{style}", *children, href=href, data_link=changed, **attributes)


def muted(text: object) -> Html:
    return tag("span.muted", text)


def mono(text: object) -> Html:
    return tag("span.mono", text)


def chip(text: object, tone: Tone = "") -> Html:
    """A small coloured label."""
    return tag(f"span.chip.{tone}", text)


def bar(fraction: float) -> Html:
    return tag("span.bar", tag("span", style=f"width:{fraction:.1%}"))


def facts(values: Mapping[str, object], *, stacked: bool = False) -> Html:
    """Labelled values in a row. With `stacked`, each label is above its value."""
    return definitions("facts.stacked" if stacked else "facts", values)


def definitions(style: str, values: Mapping[str, object]) -> Html:
    """A definition list with the CSS class `style`. Values that are None are left out."""
    pairs = (tag("div", tag("dt", k), tag("dd", v)) for k, v in values.items() if v is not None)
    return tag(f"dl.{style}", *pairs)
