"""The files that may be opened. A URL picks one by its key, and never names a path.

A key is `attached/<id>`, `upload/<digest of the content>` or `data-<digest of the folder's
path>/<path in it>`. None depends on what else is on offer, or on the order of the folders.
"""

import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components.records import run_of
from tensorkeep_dashboard.context import Context

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nxs", ".nx", ".nc", ".cxi", ".mat")
MAX_FILES = 5000
MAX_UPLOADS = 4
_MAX_ENTRIES = 200_000
_DATA_KEY = re.compile(r"data(?P<folder>\d+|-[0-9a-f]+)/(?P<name>.+)")


@dataclass(frozen=True)
class Source:
    """A file on offer. `path` is a function, because an attachment may need fetching first."""

    label: str
    name: str
    path: Callable[[], Path]
    allowed: tuple[Path, ...] = ()

    def open(self) -> tk.Inspector:
        return tk.Inspector(self.path(), allowed=self.allowed)


def available(context: Context) -> dict[str, Source]:
    """The files by key. No two have the same label, since a select box tells them apart by that."""
    sources: dict[str, Source] = dict(st.session_state.get("uploads", {}))
    for attached in _attachments(context):
        step = "" if attached.step is None else f", step {attached.step:,}"
        label = f"{attached.name} ({run_of(attached)}{step})"
        path = partial(context.registry.attachment_path, attached)
        sources[f"attached/{attached.id}"] = Source(label, attached.name, path)
    for folder in context.data:
        prefix, title = f"data-{_digest(os.fsencode(folder))}", _title(folder, context.data)
        for name in _files_under(folder)[0]:
            path = partial(_inside, folder, name, context.data)
            source = Source(f"{title}/{name}", name.rpartition("/")[2], path, context.data)
            sources[f"{prefix}/{name}"] = source
    labels = Counter(source.label for source in sources.values())
    for key, source in sources.items():
        if labels[source.label] > 1:
            mark = key.partition("/")[0] if source.allowed else key
            sources[key] = replace(source, label=f"{source.label} · {mark[-6:]}")
    return sources


def namesakes(key: str, sources: Mapping[str, Source]) -> list[str]:
    """The keys of the files that lie at the same path as `key`, in any --data folder."""
    match = _DATA_KEY.fullmatch(key)
    data = (other for other, source in sources.items() if source.allowed)
    return [other for other in data if other.partition("/")[2] == match["name"]] if match else []


def resolve(key: str, sources: Mapping[str, Source]) -> str | None:
    """The offered file that a link means; None if there is none, or it could be several.

    Older links give a folder by its position, as in `data0/train.h5`, and that may have changed.
    """
    if key in sources:
        return key
    match, alike = _DATA_KEY.fullmatch(key), namesakes(key, sources)
    return alike[0] if match and match["folder"].isdigit() and len(alike) == 1 else None


def crowded(context: Context) -> list[str]:
    """The --data folders that hold more files than are offered."""
    return [_title(folder, context.data) for folder in context.data if _files_under(folder)[1]]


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
    key = f"upload/{_digest(upload.getbuffer())}"
    earlier = (pair for pair in st.session_state.get("uploads", {}).items() if pair[0] != key)
    st.session_state["uploads"] = {key: source, **dict(islice(earlier, MAX_UPLOADS - 1))}
    st.query_params.from_dict({"file": key})


def _attachments(context: Context) -> list[tk.Attachment]:
    try:
        return [each for each in reversed(context.registry.attachments()) if each.samples]
    except tk.NotFoundError:
        return []


def _digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


def _title(folder: Path, folders: tuple[Path, ...]) -> str:
    """The shortest end of a folder's path that no other folder has."""
    for length in range(1, len(folder.parts)):
        end = folder.parts[-length:]
        if all(other == folder or other.parts[-length:] != end for other in folders):
            return "/".join(end)
    return str(folder)


@st.cache_resource(ttl=5, show_spinner=False)
def _files_under(folder: Path) -> tuple[list[str], bool]:
    """The names of the files to offer, and whether the search stopped before the end."""
    entries = _walk(folder)
    found = (p for p in islice(entries, _MAX_ENTRIES) if p.lower().endswith(SUFFIXES))
    names = [Path(path).relative_to(folder).as_posix() for path in islice(found, MAX_FILES)]
    return sorted(filter(str.isprintable, names)), any(found) or any(entries)


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (f"{parent}/{name}" for name in sorted(names) if not name.startswith("."))


def _inside(folder: Path, name: str, folders: tuple[Path, ...]) -> Path:
    path = folder / name
    if not any(map(path.resolve().is_relative_to, folders)):
        raise tk.InvalidInputError(
            f"{path.name} is a link that leads outside the --data folders, so it is not opened."
            " Add its folder with another --data."
        )
    return path
