"""Which runs are ticked. The URL lists their references."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url
from tensorkeep_dashboard.components.markup import Html, link

Listed = TypeVar("Listed", bound=tk.RunInfo | tk.TrashedRun)


def refs() -> list[str]:
    return [*dict.fromkeys(filter(None, st.query_params.get_all("compare")))]


def among(runs: Sequence[Listed]) -> list[Listed]:
    """The ticked ones, in the order of their ticking."""
    by_ref = {run.ref: run for run in runs}
    return [by_ref[ref] for ref in refs() if ref in by_ref]


def absent(runs: Iterable[tk.RunInfo | tk.TrashedRun]) -> list[str]:
    known = {run.ref for run in runs}
    return [ref for ref in refs() if ref not in known]


def follow(old: str, new: str) -> None:
    st.query_params["compare"] = [new if ref == old else ref for ref in refs()]


def box(ref: str) -> Html:
    toggles = {"data_toggle": "compare", "data_value": ref}
    return _box(url.here(), ref in refs(), f"Compare {ref}", **toggles)


def box_of_all(shown: Sequence[str]) -> Html:
    others = [ref for ref in refs() if ref not in shown]
    full = {*shown} <= {*refs()}
    after = others if full else [*others, *shown]
    return _box(url.here(compare=after), full, "Tick all on this page")


def _box(address: str, ticked: bool, label: str, **more: str) -> Html:
    state = str(ticked).lower()
    return link(
        address, style="check", role="checkbox", aria_checked=state, aria_label=label, **more
    )
