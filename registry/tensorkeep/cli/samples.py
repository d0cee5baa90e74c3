"""`tensorkeep samples`: the tree of an HDF5 file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkeep.cli import output

if TYPE_CHECKING:
    from tensorkeep.samples.inspector import Inspector, Node

app = typer.Typer()

# A group may be linked from many places, even from itself, so a small file's tree can be endless.
_MAX_NODES = 100_000
_MAX_DEPTH = 64


@app.command("samples", rich_help_panel="Look")
def samples(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="An HDF5 file.")],
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many members of each group to list.")
    ] = 20,
    as_json: output.Json = False,
) -> None:
    """Print the tree of an HDF5 file."""
    from tensorkeep.samples.inspector import Inspector

    with Inspector(path) as file:
        tree = _tree(file, file.node(), limit, iter(range(_MAX_NODES)), attributes=as_json)
    if as_json:
        output.print_json(tree)
        return
    rows = [[path.name, "", "", "", "", tree["problem"] or ""], *_rows(tree, "")]
    output.table(["NAME", "SHAPE", "TYPE", "CHUNKS", "FILTERS", "NOTE"], rows)


def _tree(
    file: Inspector, node: Node, limit: int, budget: Iterator[int], *, attributes: bool
) -> dict[str, Any]:
    """Describe a node and its members as dicts. Each member uses up one item of `budget`."""
    entry = {"name": node.name, **asdict(node)}
    if attributes and node.kind != "link":
        entry["attributes"] = {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in file.attributes(node.path).items()
        }
    if node.kind == "group":
        members = file.children(node.path, limit=limit) if node.path.count("/") < _MAX_DEPTH else []
        entry["children"] = [
            _tree(file, member, limit, budget, attributes=attributes)
            for member, _ in zip(members, budget, strict=False)
        ]
    return entry


def _rows(group: dict[str, Any], indent: str) -> Iterator[list[str]]:
    """The table's rows for everything below a group."""
    children = group.get("children", [])
    hidden = (group["members"] or 0) - len(children)
    for node in children:
        last = node is children[-1] and not hidden
        name = node["name"] + ("/" if node["kind"] == "group" else "")
        readable = node["kind"] == "dataset" and node["dtype"]
        yield [
            indent + ("└─ " if last else "├─ ") + name,
            output.shape(node["shape"]) if readable else "",
            node["dtype"] or "",
            output.shape(node["chunks"]) if node["chunks"] else "",
            ", ".join(node["filters"]),
            node["problem"] or node["warning"] or (f"→ {node['target']}" if node["target"] else ""),
        ]
        yield from _rows(node, indent + ("   " if last else "│  "))
    if hidden:
        yield [f"{indent}└─ … {hidden:,} more", "", "", "", "", "--limit lists more"]
