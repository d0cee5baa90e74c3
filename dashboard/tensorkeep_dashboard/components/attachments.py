"""A run's attachments: where to look at each, and how to download it."""

from pathlib import PurePosixPath

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import note, section, show
from tensorkeep_dashboard.components.markup import link, muted, tag
from tensorkeep_dashboard.components.records import run_of
from tensorkeep_dashboard.context import Context

# Streamlit holds a whole download in the dashboard's memory.
MAX_DOWNLOAD = 256 * 10**6
_PER_PAGE = 8
_FETCH = """\
import shutil
import tensorkeep as tk

registry = tk.Registry({url})
attached = {{each.id: each for each in registry.attachments({run})}}
path = registry.attachment_path(attached[{id}])
shutil.copyfile(path, {name})"""


def render(context: Context, run: tk.RunInfo) -> None:
    """The Run view's section, newest first. It draws nothing if the run has no attachments."""
    attached = context.registry.attachments(run)[::-1]
    if not attached:
        return
    size = tk.format_size(sum(each.size for each in attached))
    section("Attachments", f"{words.counted(len(attached), 'file')}, {size}")
    shown, pager = url.page("attachments", len(attached), _PER_PAGE)
    with st.container(border=True, gap=None, key="attachments"):
        for each in attached[shown]:
            with st.container(horizontal=True, vertical_alignment="center", wrap=False):
                _describe(each)
                download(context, each)
    if pager:
        note(pager)


def download(context: Context, attachment: tk.Attachment) -> None:
    """A button that reads the file only when it is pressed. For a large one, it shows code."""
    registry, name = context.registry, file_name(attachment)
    icon, key = ":material/download:", f"download-{attachment.id}"
    if attachment.size <= MAX_DOWNLOAD:
        st.download_button(
            "Download",
            lambda: registry.attachment_path(attachment).read_bytes(),
            name,
            "application/octet-stream",
            key=key,
            on_click="ignore",
            type="tertiary",
            icon=icon,
        )
        return
    with st.popover("Download", type="tertiary", icon=icon, key=key):
        note(f"A file above {tk.format_size(MAX_DOWNLOAD)} is fetched from the registry itself:")
        texts = {"url": registry.url, "run": run_of(attachment), "id": attachment.id, "name": name}
        st.code(_FETCH.format_map({k: words.quoted(v) for k, v in texts.items()}), "python")


def file_name(attachment: tk.Attachment) -> str:
    """Its own name. Logged samples share theirs and have no ending, so they get the step too."""
    name = attachment.name.replace("/", "_").replace("\\", "_")
    if not attachment.samples or PurePosixPath(name).suffix:
        return name
    return f"{name}.h5" if attachment.step is None else f"{name}-{attachment.step}.h5"


def _describe(attachment: tk.Attachment) -> None:
    name, stepped = attachment.name, attachment.step is not None
    address = url.to("predictions", run=run_of(attachment), name=name, at=attachment.id)
    row = tag(
        "div.attachment",
        tag("strong", name, title=f"Attached {words.moment(attachment.created)}"),
        muted(f"step {attachment.step:,}") if stepped else None,
        muted(tk.format_size(attachment.size)),
        link(url.to("samples", file=f"attached/{attachment.id}"), "Samples")
        if attachment.samples
        else None,
        link(address, "Predictions") if attachment.samples and stepped else None,
    )
    show(row)
