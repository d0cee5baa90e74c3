"""The files that may be opened. A URL picks from this list, and never names a path."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components.records import run_of
from tensorkeep_dashboard.context import Context

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nxs", ".nx", ".nc", ".cxi", ".mat")
MAX_FILES = 5000
_MAX_ENTRIES = 200_000


@dataclass(frozen=True)
class Source:
    """A file on offer. `path` is a function, because an attachment may need fetching first."""

    label: str
    name: str
    path: Callable[[], Path]
    allowed: tuple[Path, ...] = ()
    run: str | None = None

    def open(self) -> tk.Inspector:
        return tk.Inspector(self.path(), allowed=self.allowed)


def available(context: Context) -> dict[str, Source]:
    sources: dict[str, Source] = dict(st.session_state.get("uploads", {}))
    for attached in _attachments(context):
        step = "" if attached.step is None else f", step {attached.step:,}"
        run = run_of(attached)
        label = f"{attached.name} ({run}{step})"
        path = partial(context.registry.attachment_path, attached)
        sources[f"attached/{attached.id}"] = Source(label, attached.name, path, run=run)
    for number, folder in enumerate(context.data):
        for name in _files_under(folder):
            path = partial(_inside, folder / name, context.data)
            sources[f"data{number}/{name}"] = Source(
                f"{folder.name}/{name}", Path(name).name, path, context.data
            )
    return sources


def find(context: Context, path: Path, run: str) -> tuple[str, Source] | None:
    """Find the file that an evaluation read at `path`, or the run's attachment of that name."""
    alike = [(key, s) for key, s in available(context).items() if s.name == path.name]
    itself = (pair for pair in alike if pair[1].allowed and pair[1].path() == path)
    return next(itself, None) or next((pair for pair in alike if pair[1].run == run), None)


def _attachments(context: Context) -> list[tk.Attachment]:
    try:
        return [each for each in reversed(context.registry.attachments()) if each.samples]
    except tk.NotFoundError:
        return []


def keep_upload() -> None:
    """Stores the uploaded file until the browser's session ends, and selects it."""
    upload = st.session_state["upload"]
    if upload is None:
        return
    folder = tempfile.TemporaryDirectory(prefix="tensorkeep-upload-")
    Path(folder.name, "upload.h5").write_bytes(upload.getbuffer())
    # The source holds the only reference to the folder, which is deleted along with it.
    source = Source(
        f"{upload.name} (uploaded)", upload.name, lambda: Path(folder.name, "upload.h5")
    )
    st.session_state["uploads"] = {"upload": source}
    st.query_params.from_dict({"file": "upload"})


@st.cache_resource(ttl=5, show_spinner=False)
def _files_under(folder: Path) -> list[str]:
    found = (p for p in islice(_walk(folder), _MAX_ENTRIES) if p.lower().endswith(SUFFIXES))
    names = (Path(path).relative_to(folder).as_posix() for path in islice(found, MAX_FILES))
    return sorted(name for name in names if name.isprintable())


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (f"{parent}/{name}" for name in names if not name.startswith("."))


def _inside(path: Path, folders: tuple[Path, ...]) -> Path:
    if not any(map(path.resolve().is_relative_to, folders)):
        raise tk.InvalidInputError(
            f"{path.name} is a link that leads outside the --data folders, so it is not opened."
            " Add its folder with another --data."
        )
    return path
