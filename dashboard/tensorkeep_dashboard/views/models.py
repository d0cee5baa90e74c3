"""The Models view: what MLflow's Model Registry has of this registry's checkpoints."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import actions, records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, table, title
from tensorkeep_dashboard.components.markup import Html, chip, concat, facts, mono, muted, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import lineage

_PAGE = 30
_RESULTS = 6
_PARENTS = 2


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry = context.registry
    versions = registry.versions()

    def refresh() -> str:
        found = len(registry.versions(refresh=True))
        return f"MLflow has {words.counted(found, 'version')} of this registry's checkpoints."

    with st.container(horizontal=True, vertical_alignment="center"):
        title("Models", note=facts(_totals(versions)) if versions else None)
        text = url.search(
            "Search", placeholder="Model, alias or run", width=240, label_visibility="collapsed"
        )
        refreshing = actions.button(context, "Refresh", needs="read", icon=":material/refresh:")
    with st.container():
        actions.show_outcome()
        if refreshing:
            actions.perform(refresh)
    if not versions:
        callout(
            "No model version is known. Promote a checkpoint on its page, or press Refresh to look"
            " for versions that were made in MLflow."
        )
        return
    found = [each for each in versions if _matches(each, text)]
    found.sort(key=lambda each: (each.name, -each.version))
    if not found:
        note(f"No model, alias or run is named like {text}.")
    shown, pager = url.page("page", len(found), _PAGE)
    for name, group in groupby(found[shown], key=lambda each: each.name):
        _model(registry, name, list(group))
    note(pager)


def _totals(versions: Sequence[tk.RegisteredVersion]) -> dict[str, object]:
    dates = [each.confirmed for each in versions if each.confirmed]
    return {
        "Names": f"{len({each.name for each in versions}):,}",
        "Versions": f"{len(versions):,}",
        "As MLflow said": records.when(min(dates)) if len(dates) == len(versions) else "undated",
    }


def _matches(version: tk.RegisteredVersion, text: str) -> bool:
    names = version.name, *version.aliases, records.run_of(version.checkpoint)
    return any(text.casefold() in name.casefold() for name in names)


def _model(registry: tk.Registry, name: str, versions: Sequence[tk.RegisteredVersion]) -> None:
    names = dict.fromkeys(metric for each in versions for metric in each.checkpoint.metrics)
    # Values by class, such as val/dice/3, would crowd out the overall ones.
    metrics = sorted(names, key=lambda metric: metric.count("/") > 1)[:_RESULTS]
    hidden = len(names) - len(metrics)
    more = f"{words.counted(hidden, 'more result')} on the checkpoints' pages" if hidden else None
    section(name, more)
    parent = cache(partial(lineage.parent, registry))

    def parents(refs: Sequence[str]) -> Html:
        rest = muted(f"and {len(refs) - _PARENTS:,} more") if refs[_PARENTS:] else None
        return concat(*(tag("div", parent(ref)) for ref in refs[:_PARENTS]), rest)

    rows = (
        [
            tag("strong", each.version),
            concat(*(chip(f"@{alias}", "good") for alias in each.aliases)),
            concat(
                records.checkpoint_link(each.checkpoint, each.checkpoint),
                " ",
                records.flags(each.checkpoint),
            ),
            *(words.number(each.checkpoint.metrics.get(metric)) for metric in metrics),
            parents(each.checkpoint.parents) or muted("–"),
            mono(" · ".join(filter(None, (each.key, each.model)))),
            records.when(each.created) if each.created else muted("Refresh for details"),
        ]
        for each in versions
    )
    header = ["Version", "Aliases", "Checkpoint", *metrics, "Came from", "Key · builder", "Made"]
    table(header, rows, right=range(3, 3 + len(metrics)))
