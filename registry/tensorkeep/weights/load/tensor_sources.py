"""Which saved tensor each live one takes, and whether the layers stood in another order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.live_state import parts_of
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.tensor_subclasses import memory_key
from tensorkeep.weights.type_notes import plain_key


@dataclass
class TensorSource:
    """Where one live tensor's values stand in the checkpoint."""

    name: str
    entry: int
    """A number for the module or state dict that holds the tensor."""
    live_position: int
    saved_position: int
    in_declared_order: bool
    """Whether the saved position is the module's own. A safetensors file sorts its names."""
    indices: list[int] = field(default_factory=list)
    """Its tensors in the manifest: several if it is in several entries, or is made of others."""


class TensorSources:
    """The source of each live tensor, gathered while a load is planned."""

    def __init__(self) -> None:
        self._sources: dict[Any, TensorSource] = {}
        self._count = 0
        self.moved: set[tuple[int, ...]] = set()
        """The shapes of the weights that have another place in their module than they had."""

    def add(self, tensors: Iterable[tuple[str, Any, Node]], parent: Node = None) -> None:
        """Record the (name, live value, node) of some of the parent's items, in live order."""
        self._count += 1
        places = {id(node): place for place, (_, node) in enumerate(tree.children(parent))}
        declared = type(parent) is dict and ("metadata" in parent or "wrappers" in parent)
        found = []
        for position, (name, live, node) in enumerate(tensors):
            if isinstance(live, torch.Tensor) and (indices := entries.tensor_indices(node)):
                source = TensorSource(
                    name, self._count, position, places.get(id(node), 0), declared
                )
                self._sources.setdefault(memory_key(live) or id(live), source).indices += indices
                found.append((source.saved_position, live))
        for (place, live), expected in zip(found, sorted(at for at, _ in found), strict=True):
            if declared and place != expected and not torch.nn.parameter.is_lazy(live):
                self.moved.add((*live.shape,))

    def add_by_path(self, live: Any, node: Node) -> None:
        """Record the tensors that have the same path in a live value and a saved one."""
        if entries.is_optimizer(node) or not entries.tensor_indices(node, optimizers=False):
            return
        saved, owner, found = dict(tree.children(node)), stateful(live), []
        for key, part in parts_of(owner.get() if owner else live) if saved else ():
            if isinstance(part, torch.Tensor):
                found.append((str(key), part, saved.get(plain_key(key))))
            else:
                self.add_by_path(part, saved.get(plain_key(key)))
        self.add(found, node)

    def of(self, tensor: torch.Tensor) -> TensorSource | None:
        return self._sources.get(memory_key(tensor) or id(tensor))


def numbered_tensors(node: Node, where: Where) -> Iterator[tuple[Where, int]]:
    """The tensors, outside of modules and optimizers, whose path has a key that is not text."""
    if entries.is_tensor(node):
        if any(type(key) is not str for key in where):
            yield where, node["index"]
    elif not (type(node) is dict and node.keys() & {"optimizer", "metadata", "wrappers"}):
        for key, child in tree.children(node):
            yield from numbered_tensors(child, (*where, key))
