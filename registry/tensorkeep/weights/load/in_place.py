"""Filling live tensors in place: which ones can be, and comparing them with saved values."""

from typing import Any

import numpy as np
import torch

from tensorkeep.store import tree
from tensorkeep.store.tree import Node
from tensorkeep.weights import entries
from tensorkeep.weights.live_state import is_writable, parts_of
from tensorkeep.weights.load.into_tensors import transfer
from tensorkeep.weights.save.capture import Capturer
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import flattened, is_composite

FillTarget = tuple[int, torch.Tensor]
"""The index of a saved tensor, and the live one that takes it."""


def targets_of(stored: StoredCheckpoint, node: Node, tensor: torch.Tensor) -> list[FillTarget]:
    """What to fill so that `tensor` takes `node`. Empty if that cannot be done in place.

    The caller must have compared the outer shapes.
    """
    if entries.is_tensor(node):
        plain = tensor.layout is torch.strided and not is_composite(tensor)
        return [(node["index"], tensor)] if plain and is_writable(tensor) else []
    if not (entries.is_subclass(node) and is_composite(tensor)):
        return []
    saved, live = dict(tree.children(node)), flattened(tensor)
    if saved.keys() != live.keys():
        return []
    if _settings(saved.pop(entries.SUBCLASS)) != _settings(_encoded(live[entries.SUBCLASS])):
        return []
    targets = []
    for name, part in saved.items():
        if entries.is_tensor(part):
            theirs, ours = stored.manifest.tensors[part["index"]], live[name]
            if (theirs.shape, f"torch.{theirs.dtype}") != ([*ours.shape], str(ours.dtype)):
                return []
        if not (found := targets_of(stored, part, live[name])):
            return []
        targets += found
    return targets


class _Describer(Capturer):
    def foreign(self, value: Any, where: tree.Where) -> Node | None:
        # Values of tensors are not compared here, so a tensor must equal no saved node.
        return object() if isinstance(value, torch.Tensor) else super().foreign(value, where)


def _encoded(value: Any) -> Node:
    """A live tensor subclass's description, encoded as a save would, to compare with a node."""
    describer = _Describer()
    describer.expanding.append((None, ()))
    return describer.encode(value)


def _settings(node: Node) -> Any:
    """A description without its devices, which may differ."""
    if type(node) is list:
        return [*map(_settings, node)]
    if type(node) is not dict:
        return node
    return None if node["t"] == "device" else {key: _settings(part) for key, part in node.items()}


def fill(stored: StoredCheckpoint, targets: list[FillTarget]) -> None:
    """Fill the targets, and tell autograd that they have changed."""
    torch.autograd.graph.increment_version([tensor for _, tensor in targets])
    transfer(stored, targets)


def clash(stored: StoredCheckpoint, named: list[tuple[str, Any, Node]]) -> tuple[str, str] | None:
    """Two names of one live tensor for which different values were saved."""
    if len({id(tensor) for _, tensor, _ in named}) == len(named):
        return None
    first: dict[int, tuple[str, int]] = {}
    for name, tensor, node in named:
        if entries.is_tensor(node):
            other, index = first.setdefault(id(tensor), (name, node["index"]))
            is_tie = index != node["index"] and isinstance(tensor, torch.Tensor)
            if is_tie and not _same_bytes(stored, index, node["index"]):
                return other, name
    return None


def _same_bytes(stored: StoredCheckpoint, a: int, b: int) -> bool:
    if stored.manifest.tensors[a][:3] != stored.manifest.tensors[b][:3]:  # Dtype, width and shape.
        return False
    windows = zip(stored.whole(a), stored.whole(b), strict=True)
    return stored.places(a) == stored.places(b) or all(
        x.tobytes() == y.tobytes() for x, y in windows
    )


def same_values(live: Any, saved: Any) -> bool:
    """Whether `live` holds the saved values, as far as its dtypes can."""
    if is_composite(live) and is_composite(saved):
        return same_values(flattened(live), flattened(saved))
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if live.shape != saved.shape or is_composite(live) or is_composite(saved):
            return False
        a, b = live.detach().to_dense().cpu(), saved.detach().to_dense().to("cpu", live.dtype)
        return bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(live, torch.device):
        return isinstance(saved, torch.device)
    if ours := dict(parts_of(live)):
        theirs = dict(parts_of(saved))
        return ours.keys() == theirs.keys() and all(same_values(ours[k], theirs[k]) for k in ours)
    return type(live) is type(saved) and bool(np.array_equal(live, saved))
