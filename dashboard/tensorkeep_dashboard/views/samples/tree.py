"""A file as a tree that is opened down to the chosen path, beside what that path holds."""

import posixpath
from typing import Any

import numpy as np
import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, section, show, table
from tensorkeep_dashboard.components.markup import Html, concat, facts, link, mono, tag
from tensorkeep_dashboard.components.pictures import Field
from tensorkeep_dashboard.views.samples import viewer

_PAGE = 25
_NEAR = 100
_MAX_DEPTH = 40
_MARKS = {"group": "▸", "dataset": "▦", "datatype": "◇", "link": "↪"}


def render(file: tk.Inspector) -> None:
    node = file.node(url.get("path", "/"))
    left, right = st.columns([1, 3], gap="medium")
    with left, guarded():
        show(tag("div.tree", _row(file, file.node(), node.path, 0)))
        path = url.bind("path", node.path, keep=["file", "view"])
        st.text_input("Go to a path", **path)
    with right:
        section(node.path, concat(node.kind, _to_sample(file, node)))
        show(facts(_storage(node)))
        if node.kind == "dataset":
            _dataset(file, node)
        elif node.problem:
            callout(node.problem, "warn")
        elif node.kind == "group":
            _members(file, node)
        if node.kind != "link" and (attributes := file.attributes(node.path)):
            section("Attributes")
            rows = ([name, mono(_text(value))] for name, value in attributes.items())
            table(["Name", "Value"], rows, wrap=[1], height=420)


def _dataset(file: tk.Inspector, node: tk.Node) -> None:
    """Draw a dataset, with those near it and any that the user names as its overlays."""
    group = node.path.removesuffix(node.name)
    near = file.near(node.path, limit=_NEAR) if len(node.shape or ()) > 1 else []
    names = (other.path.removeprefix(group) for other in near)
    others = {name: Field(file, name, other) for name, other in zip(names, near, strict=True)}
    if (typed := url.get("overlay")) and typed not in others:
        others[typed] = Field(file, typed, file.node(posixpath.join(group, typed)))
    field = Field(file, node.name, node)
    if look := viewer.view(field, others):
        if typed and not look.fits(field, others[typed]):
            problem = others[typed].node.problem
            callout(problem or f"{typed} does not have the proportions of this image.", "warn")
        box = url.bind("overlay", typed, twin=True)
        st.text_input("Lay another dataset over it", placeholder="Its path", width=420, **box)


def _to_sample(file: tk.Inspector, node: tk.Node) -> Html | None:
    if not (found := file.locate(node.path)):
        return None
    group, index = found
    address = url.to("samples", file=url.get("file"), view="sample", group=group, sample=index)
    return concat(" · ", link(address, "Open its sample"))


def _address(node: tk.Node, depth: int) -> str:
    pages = {f"page{level}": url.get(f"page{level}") or None for level in range(depth)}
    return url.to("samples", file=url.get("file"), view="tree", path=node.path, **pages)


def _row(file: tk.Inspector, node: tk.Node, chosen: str, depth: int) -> Html:
    above = f"{chosen}/".startswith(node.path.rstrip("/") + "/")
    opened = node.kind == "group" and above and depth < _MAX_DEPTH
    row = link(
        _address(node, depth),
        tag("span.mark", "⚠" if node.problem else "▾" if opened else _MARKS[node.kind]),
        tag("span.name", node.name),
        tag("span.about.muted", _summary(node)),
        style="row",
        aria_current="true" if node.path == chosen else None,
    )
    if not opened:
        return row
    children, pager = _page(file, node, depth)
    rows = (_row(file, child, chosen, depth + 1) for child in children)
    return concat(row, tag("div.branch", *rows, pager and tag("div.note", pager)))


def _page(file: tk.Inspector, group: tk.Node, depth: int) -> tuple[list[tk.Node], Html | None]:
    shown, pager = url.page(f"page{depth}", group.members or 0, _PAGE)
    return file.children(group.path, start=shown.start, limit=_PAGE), pager


def _members(file: tk.Inspector, group: tk.Node) -> None:
    if not group.members:
        return
    depth = group.path.rstrip("/").count("/")
    children, pager = _page(file, group, depth)
    note(link(url.to("samples", file=url.get("file"), group=group.path), "Browse it as samples"))
    columns = ["shape", "type", "chunks", "compression"]
    rows = (
        [
            link(_address(child, depth + 1), child.name),
            *(
                [_storage(child)[column] for column in columns]
                if child.kind == "dataset"
                else [_summary(child), child.kind, None, None]
            ),
            child.problem or child.warning,
        ]
        for child in children
    )
    table(["Name", *map(str.title, columns), ""], rows, wrap=[2, 5])
    note(pager)


def _summary(node: tk.Node) -> str:
    if node.kind == "group":
        return words.counted(node.members or 0, "member")
    if node.kind == "link":
        return f"→ {node.target}" if node.target else ""
    known = node.kind == "dataset" and node.dtype
    return f"{words.shape(node.shape)} {node.dtype}" if known else node.dtype or ""


def _storage(node: tk.Node) -> dict[str, Any]:
    dataset = node.kind == "dataset" and node.dtype is not None
    return {
        "members": None if node.members is None else f"{node.members:,}",
        "shape": words.shape(node.shape) if dataset else None,
        "type": node.dtype,
        "chunks": words.shape(node.chunks) if node.chunks else "none" if dataset else None,
        "compression": ", ".join(node.filters) or "none" if dataset else None,
        "links to": node.target,
    }


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = np.array2string(value, threshold=200, separator=", ", max_line_width=10_000)
    return words.clipped(value, 20_000)
