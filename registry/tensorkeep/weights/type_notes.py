"""Notes on the classes of saved values, which the stored values do not show. This needs no torch.

The notes are attached to the tree's first mapping, where a reader that does not know them ignores
them. Classes are noted by name, to be compared with those of the live objects, and are never
imported.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep.errors import CorruptError
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries


class OptimizerNote(NamedTuple):
    kind: str
    parameters: list[int | None]
    """For each parameter in the order of the groups, its tensor in the manifest if it was saved."""


def plain_key(key: Any) -> Any:
    """A key as it comes back from a checkpoint: an Enum's value, say."""
    return key if type(key) in (str, int) else tree.decode(tree.encode(key))


def _holder(root: Node) -> Node:
    """The node that carries the notes: the first mapping in the tree."""
    return next((node for _, node in entries.walk(root) if "keys" in node), {})


@dataclass
class Notes:
    """The notes of one checkpoint. Each table is keyed by the path in the state."""

    values: dict[Where, str] = field(default_factory=dict)
    """The class of each Enum, dataclass and namedtuple."""
    keys: dict[Where, str] = field(default_factory=dict)
    """Likewise where the last part of the path was one, as a key or as a member of a set."""
    objects: dict[Where, str] = field(default_factory=dict)
    """The class of each object that gave its state."""
    optimizers: dict[Where, OptimizerNote] = field(default_factory=dict)

    def attach(self, root: Node) -> None:
        tables = {
            name: [[tree.encode(where), note] for where, note in table.items()]
            for name, table in vars(self).items()
            if table
        }
        if tables:
            _holder(root)["notes"] = tables

    @staticmethod
    def of(root: Node) -> "Notes":
        notes, tables = Notes(), _holder(root).get("notes", {})
        try:
            for name, table in vars(notes).items():
                for where, note in tables.get(name, ()):
                    table[tree.decode(where)] = (
                        OptimizerNote(*note) if name == "optimizers" else note
                    )
        except (AttributeError, TypeError, ValueError) as error:
            raise CorruptError(f"its notes on types are malformed ({error!r})") from error
        return notes
