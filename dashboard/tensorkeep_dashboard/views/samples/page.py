"""Chooses a file, and how to look at it."""

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url
from tensorkeep_dashboard.components.display import callout, note, title
from tensorkeep_dashboard.components.markup import concat, link
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.samples import browse, sources, tree


def render(context: Context) -> None:
    files = sources.available(context)
    if files and not url.get("file"):
        st.query_params["file"] = next(iter(files))
    chosen = url.get("file")
    with st.container(horizontal=True, vertical_alignment="center"):
        title("Samples")
        switch = st.container(width="content")
        if files:
            url.picker("File", "file", files, [], format_func=lambda k: files[k].label, width=420)
        with st.popover("Upload", icon=":material/upload:"):
            st.file_uploader("An HDF5 file", key="upload", on_change=sources.keep_upload)
    if chosen not in files:
        if chosen:
            callout(f"{chosen} is not among the files that this dashboard may open.", "warn")
        _how_to_add()
        return

    with files[chosen].open() as file:
        group = url.get("group", "/")
        count, reason = _count(file, group)
        views = {"sample": "Samples", "gallery": "Gallery", "tree": "Tree"}
        if not url.get("view") and not url.get("group") and not _has_samples(file, count):
            st.query_params["view"] = "tree"
        with switch:
            view = url.switch("View", "view", views, label_visibility="collapsed")
        if view == "tree":
            tree.render(file)
        elif not count:
            callout(concat(reason, " ", link(url.here(view="tree", path=group), "Open the tree.")))
        elif view == "gallery":
            browse.gallery(file, group, count)
        else:
            browse.one(file, group, count)


def _count(file: tk.Inspector, group: str) -> tuple[int, str]:
    """How many samples the group holds, and what to say if it holds none."""
    try:
        return file.sample_count(group), f"{group} holds no samples."
    except tk.TensorkeepError as error:
        return 0, str(error)


def _has_samples(file: tk.Inspector, count: int) -> bool:
    """Guess whether the file is meant as samples: several, each with the same several fields."""
    if count and "tensorkeep_parallel" in file.attributes():  # `log_samples` wrote it.
        return True
    try:
        first, last = (file.sample(index).fields for index in (0, count - 1))
    except tk.TensorkeepError:
        return False
    return count > 1 and len(first) > 1 and first.keys() == last.keys()


def _how_to_add() -> None:
    note("Upload an HDF5 file, attach one to a run, or start the dashboard with a folder of them.")
    st.code('run.attach_samples("predictions.h5", step=step)', language="python")
    st.code("tensorkeep ui --data path/to/folder", language="bash")
