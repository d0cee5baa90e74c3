"""Chooses a file, and how to look at it."""

from collections.abc import Mapping

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url
from tensorkeep_dashboard.components.display import callout, note, title
from tensorkeep_dashboard.components.markup import concat, link, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.samples import gallery, sample, sources, tree
from tensorkeep_dashboard.views.samples.sample_set import SampleSet

_VIEWS = {"sample": "Samples", "gallery": "Gallery", "tree": "Tree"}


def render(context: Context) -> None:
    files = sources.available(context)
    if files and not url.get("file"):
        st.query_params["file"] = next(iter(files))
    chosen = sources.resolve(url.get("file"), files)
    with st.container(horizontal=True, vertical_alignment="center"):
        title("Samples")
        switches = st.container(width="content", horizontal=True, vertical_alignment="center")
        if files:
            st.selectbox(
                "File",
                files,
                format_func=lambda key: files[key].label,
                label_visibility="collapsed",
                width=420,
                **url.bind("file", chosen, keep=[]),
            )
        with st.popover("Upload", icon=":material/upload:"):
            st.file_uploader("An HDF5 file", key="upload", on_change=sources.keep_upload)
    if crowded := sources.crowded(context):
        note(f"Not every file under {', '.join(crowded)} is offered. Give --data a smaller folder.")
    if chosen is None:
        _not_offered(url.get("file"), files)
        return

    with files[chosen].open() as file:
        sets = file.sample_sets()
        samples = SampleSet.in_url(file, sets)
        if not url.get("view") and not url.get("group") and not _is_meant(samples):
            st.query_params["view"] = "tree"
        with switches:
            view = url.switch("View", "view", _VIEWS, label_visibility="collapsed")
            if sets and view != "tree":
                _choose_set(sets, samples.group)
        if view == "tree":
            tree.render(file)
        elif not samples.count:
            to_tree = link(url.here(view="tree", path=samples.group), "Open the tree.")
            callout(concat(samples.reason, " ", to_tree))
        elif view == "gallery":
            gallery.render(samples)
        else:
            sample.render(samples)


def _choose_set(sets: list[str], group: str) -> None:
    options, stale = list(dict.fromkeys([*sets, group])), ["sample", "name", "page", "only"]
    url.select(
        "Set", "group", options, default=group, drop=stale, label_visibility="collapsed", width=160
    )


def _is_meant(samples: SampleSet) -> bool:
    """Guess whether the file is meant as samples: they share several fields."""
    if samples.count and "tensorkeep_parallel" in samples.file.attributes():  # By `log_samples`.
        return True
    try:
        first, last = (samples.at(index)[1] for index in (0, samples.count - 1))
    except tk.TensorkeepError:
        return False
    grouped = any(not field.place for field in first.values())
    return (samples.count > 1 or grouped) and len(first.keys() & last.keys()) > 1


def _not_offered(key: str, files: Mapping[str, sources.Source]) -> None:
    if alike := sources.namesakes(key, files):
        choices = (tag("div", link(url.here(file=other), files[other].label)) for other in alike)
        text = "This link names none of the --data folders. Choose the file that it means:"
        callout(concat(text, *choices), "warn")
        return
    if key.startswith("upload"):
        callout("An upload lasts only as long as its browser tab. Upload the file again.", "warn")
    elif key:
        callout(f"{key} is not among the files that this dashboard may open.", "warn")
    note("Upload an HDF5 file, attach one to a run, or start the dashboard with a folder of them.")
    st.code('run.attach_samples("predictions.h5", step=step)', language="python")
    st.code("tensorkeep ui --data path/to/folder", language="bash")
