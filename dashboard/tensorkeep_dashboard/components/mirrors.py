"""Keeps the widgets in step with the URL, though the browser hears of each change late.

Left alone, Streamlit loses changes in three ways:

- Each request carries the URL as the browser has it. One that is sent before the answer to a click
  arrives, such as a live page's poll or a second click, brings back the URL from before the click.
  So the URLs that were replaced are ignored, until the browser has caught up or follows a link.
- A request stops the draw in progress wherever it is, even before a widget's callback, which is
  then never called. So changes are found by comparing values, at the start of every draw.
- After a value is sent to a widget, requests still carry its old one for a while, which looks like
  the user's choice. So a new value from the URL makes a new widget.

Streamlit's own `bind="query-params"` does not serve: it puts labels in the URL, not values, takes
defaults and unknown values out of it, and lets nothing else change a bound parameter.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

Params = dict[str, list[str]]
# No request is later than this. After it, a dialog or a callback may put back a replaced URL.
_LATE_SECONDS = 5


@dataclass
class _Mirror:
    """A widget that stands for the parameter `name`.

    Attributes:
        drops: Whether a change of this parameter removes another, given its name.
        value: What it should show.
        shown: What it held when last looked at. It differs where Streamlit corrected `value`.
        delivered: Whether the browser has it. A draw that is stopped may never get there.
    """

    name: str
    key: str
    drops: Callable[[str], bool]
    value: object
    shown: object
    delivered: bool = False


@dataclass
class _Tab:
    """What is known of one browser tab.

    Attributes:
        params: What its URL should hold.
        replaced: What it held before, while requests may still bring that.
        delivered: When the first draw after a change of `params` ended, so the browser got them.
        writer: The request that last sent them.
    """

    view: str = ""
    params: Params = field(default_factory=dict)
    replaced: deque[Params] = field(default_factory=lambda: deque(maxlen=50))
    delivered: float | None = None
    writer: object = None
    mirrors: dict[str, _Mirror] = field(default_factory=dict)
    renewals: int = 0

    def move_to(self, params: Params) -> None:
        if params != self.params:
            self.replaced.append(self.params)
            self.params, self.delivered = params, None


def current() -> Params:
    return {name: st.query_params.get_all(name) for name in st.query_params}


def mirror(slot: str, name: str, value: object, drops: Callable[[str], bool]) -> dict[str, Any]:
    """The arguments that make the widget in `slot` show `value`, and stand for `name`."""
    tab = _tab()
    known = tab.mirrors.get(slot)
    if known is None or known.key not in st.session_state:
        known = _Mirror(name, known.key if known else slot, drops, value, value)
    elif value != known.value:
        tab.renewals += 1
        known = _Mirror(name, f"{slot}-{tab.renewals}", drops, value, value)
    if not known.delivered or st.session_state[known.key] != value:
        st.session_state[known.key] = value
    known.drops, known.shown, tab.mirrors[slot] = drops, value, known
    return {"key": known.key, "on_change": _settle}


@contextmanager
def in_step() -> Iterator[None]:
    """Surrounds the drawing of a view, which then finds the user's every choice in the URL."""
    _settle()
    tab = _tab()
    try:
        yield
    finally:
        # A view may write to the URL too, as when it fills in a default.
        tab.move_to(current())
    for each, value in _held(tab):
        each.shown, each.delivered = value, True
    tab.delivered = tab.delivered or time.monotonic()


def _settle() -> None:
    """Work out the URL from the request's and from the widgets that the user has changed."""
    request, tab, arrived = get_script_run_ctx(), _tab(), current()
    assert request is not None
    if tab.delivered and time.monotonic() > tab.delivered + _LATE_SECONDS:
        tab.replaced.clear()
    if request.is_history_navigation or request.page_script_hash != tab.view:
        tab.view, tab.params, tab.delivered = request.page_script_hash, arrived, time.monotonic()
        tab.replaced.clear()
    elif arrived not in tab.replaced:
        tab.move_to(arrived)
    # No call in this loop reaches Streamlit, so a draw cannot be stopped halfway through it.
    for each, value in _held(tab):
        if value != each.shown:
            each.value = each.shown = value
            each.delivered = True
            kept = {k: v for k, v in tab.params.items() if k != each.name and not each.drops(k)}
            tab.move_to(kept if value is None else kept | {each.name: _spelled(value)})
    if tab.delivered and tab.params == arrived:
        tab.replaced.clear()  # The browser has caught up.
    # After a change and its undoing, the request's URL is right but is about to be replaced.
    # It is written no more often than needed, since a late write would undo a link.
    if tab.params != arrived or not (tab.delivered or tab.writer is request):
        st.query_params.from_dict(tab.params)
        tab.writer = request


def _tab() -> _Tab:
    tab: _Tab = st.session_state.setdefault("browser-tab", _Tab())
    return tab


def _held(tab: _Tab) -> list[tuple[_Mirror, object]]:
    """The widgets that are on the page, each with its value."""
    drawn = [each for each in [*tab.mirrors.values()] if each.key in st.session_state]
    return [(each, st.session_state[each.key]) for each in drawn]


def _spelled(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        # An empty choice is written too, since no parameter at all means the default.
        return [str(each) for each in value] or [""]
    return [str(int(value) if isinstance(value, bool) else value)]
