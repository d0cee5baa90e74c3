"""The URL holds every selection, so a link shows what its sender saw. Widgets only mirror it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from tensorkeep_dashboard.components import mirrors
from tensorkeep_dashboard.components.display import note, show
from tensorkeep_dashboard.components.markup import Change, Html, concat, link, muted, tag

_LISTED = 500


def get(name: str, default: str = "") -> str:
    return st.query_params.get(name, default)


def values(name: str) -> list[str] | None:
    """A list from the URL: empty for `name=`, and None if the URL does not have it."""
    return [*filter(None, st.query_params.get_all(name))] if name in st.query_params else None


def number(name: str, default: float | None = None) -> float | None:
    try:
        value = float(get(name))
    except ValueError:
        return default
    return value if math.isfinite(value) else default


def integer(name: str, low: int, high: int, default: int | None = None) -> int:
    value = number(name, default)
    return low if value is None else max(low, min(int(value), high))


def one_of(name: str, options: Sequence[str], default: str | None = None) -> str:
    if name in st.query_params and get(name) in options:
        return get(name)
    return options[0] if default is None else default


def to(view: str, /, **params: object) -> str:
    """The address of another view."""
    given = {name: value for name, value in params.items() if value is not None}
    return f"./{view}?{urlencode(given, doseq=True)}"


def here(**changes: object) -> str:
    """This address with some parameters changed; None removes one."""
    return Change("?" + to("", **mirrors.current() | changes).partition("?")[2], changes)


def bind(
    name: str,
    value: object,
    *,
    keep: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    twin: bool = False,
) -> dict[str, Any]:
    """The arguments that make a widget show `value`, and write a change to the URL.

    A change removes the parameters that described the old choice: those in `drop`, and with `keep`
    all that are not listed. Pass `twin` for the second of two widgets that share a parameter. A
    number box can be emptied only if it is also given `value=None`.
    """

    def drops(other: str) -> bool:
        return other in drop or (keep is not None and other not in keep)

    return mirrors.mirror(f"url-{name}-twin" if twin else f"url-{name}", name, value, drops)


def run_box(
    label: str, refs: Sequence[str], chosen: str, bound: dict[str, Any], **style: Any
) -> None:
    """A select box of references. Thousands would take the browser most of a second to draw."""
    if len(refs) <= _LISTED:
        st.selectbox(label, refs, **bound, **style)
        return
    listed = dict.fromkeys([*refs[:_LISTED], *([chosen] if chosen in refs else [])])
    with st.container(width=style.get("width", "stretch"), gap="xxsmall"):
        st.selectbox(label, listed, accept_new_options=True, **bound, **style)
        note(f"The newest {_LISTED} are listed. Type any other in full.")


def select(
    label: str,
    name: str,
    options: Sequence[str],
    *,
    default: str | None = None,
    text: Callable[[str], str] = str,
    keep: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    **style: Any,
) -> str:
    value = one_of(name, options, default)
    style |= bind(name, value, keep=keep, drop=drop)
    st.selectbox(label, options, format_func=text, **style)
    return value


def switch(
    label: str,
    name: str,
    options: Mapping[str, str],
    keep: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    **style: Any,
) -> str:
    """A row of buttons with one pressed; `options` maps each value to its label."""
    value = one_of(name, list(options))
    style |= bind(name, value, keep=keep, drop=drop)
    st.segmented_control(label, options, format_func=options.__getitem__, required=True, **style)
    return value


def tabs(options: Mapping[str, str], *, keep: Sequence[str] = ()) -> str:
    """Draw a row of tabs and return the chosen one, so that only that one need be computed.

    Changing tab drops every parameter that is not in `keep`.
    """
    chosen = one_of("tab", list(options))
    dropped = dict.fromkeys(name for name in st.query_params if name not in keep)
    links = (
        link(here(**dropped | {"tab": tab}), text, aria_current="page" if tab == chosen else None)
        for tab, text in options.items()
    )
    show(tag("nav.tabs", *links))
    return chosen


def toggle(label: str, name: str) -> bool:
    return st.toggle(label, **bind(name, get(name) == "1"))


def search(label: str, **style: Any) -> str:
    st.text_input(label, icon=":material/search:", **bind("q", get("q")), **style)
    return get("q")


def slider(label: str, name: str, count: int, default: int = 0, **style: Any) -> int:
    """Draw a slider over the positions from 0 to `count` - 1, and return the chosen one."""
    value = integer(name, 0, count - 1, default)
    if count > 1:
        # A slider whose range changes starts again from its default, so that is the value too.
        st.slider(label, 0, count - 1, value, **bind(name, value), **style)
    return value


def fraction(label: str, name: str, default: float, *, high: float = 1, **style: Any) -> float:
    """Draw a slider from 0 to `high`, and return its value."""
    value = max(0.0, min(number(name, default) or 0.0, float(high)))
    st.slider(label, 0.0, float(high), step=0.01, **bind(name, value), **style)
    return value


def page(name: str, count: int, size: int) -> tuple[slice, Html | None]:
    """Which of `count` items to show, and links to the other pages if there are any."""
    last = max(1, math.ceil(count / size))
    current = integer(name, 1, last)
    shown = slice((current - 1) * size, min(current * size, count))
    if last == 1:
        return shown, None

    def step(text: str, target: int) -> Html:
        there = 1 <= target <= last and target != current
        address = here(**{name: target})
        return concat(link(address, text, style="pager") if there else muted(text), "\u2003")

    span = f"{shown.start + 1:,}–{shown.stop:,} of {count:,}\u2003"
    back = concat(step("First", 1), step("Previous", current - 1))
    return shown, concat(back, span, step("Next", current + 1), step("Last", last))
