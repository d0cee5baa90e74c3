"""Finding things in a manifest's tree: its tensors, its optimizers, and the model's weights."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import MismatchError, NotFoundError, advice
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights.names.prefixes import Names, normalized_names

log = logging.getLogger("tensorkeep")

SUBCLASS = "__tensor_subclass__"
"""The first key of the dict that stands for a tensor made of other tensors."""
MODEL_KEYS = ("model", "model_state_dict", "state_dict", "model_state", "net", "network", "params")
"""The keys under which a state commonly has its model, in order of preference."""


def is_tensor(node: Node) -> bool:
    return type(node) is dict and node["t"] == "tensor"


def is_subclass(node: Node) -> bool:
    """Whether the node stands for a tensor subclass that was saved as its inner tensors."""
    return type(node) is dict and node.get("keys", [])[:1] == [SUBCLASS]


def is_optimizer(node: Node) -> bool:
    return type(node) is dict and "optimizer" in node


def path_text(where: Where) -> str:
    return "/".join(map(str, where))


def walk(node: Node, where: Where = (), *, optimizers: bool = True) -> Iterator[tuple[Where, Node]]:
    """Each node that is not a plain scalar, parents first."""
    if isinstance(node, dict | list) and (optimizers or not is_optimizer(node)):
        yield where, node
        if isinstance(node, list) or "items" in node:
            for key, child in tree.children(node):
                yield from walk(child, (*where, key), optimizers=optimizers)


def tensor_paths(node: Node) -> Iterator[tuple[Where, int]]:
    """Where each tensor or array stands, and its index in the manifest."""
    for where, each in walk(node):
        if isinstance(each, dict) and "index" in each:
            yield where, each["index"]


def tensor_indices(node: Node, *, optimizers: bool = True) -> set[int]:
    """The indices of the tensors and arrays under a node. Faster than `tensor_paths`."""
    found, rest = set(), [node]
    while rest:
        each = rest.pop()
        if type(each) is list:
            rest += each
        elif type(each) is dict and (optimizers or "optimizer" not in each):
            if "index" in each:
                found.add(each["index"])
            elif "items" in each:
                rest += each["items"]
    return found


def is_weight(node: Node) -> bool:
    return type(node) is dict and (node["t"] in ("tensor", "sparse") or is_subclass(node))


def _has_weights(node: Node) -> bool:
    """Whether the node is a mapping with text keys and at least one tensor."""
    return (
        tree.is_mapping(node)
        and not is_subclass(node)
        and all(type(key) is str for key in node["keys"])
        and any(map(is_weight, node["items"]))
    )


def is_state_dict(node: Node) -> bool:
    """Whether the node came from a module, or holds only tensors and extra state."""
    return _has_weights(node) and (
        "wrappers" in node
        or "metadata" in node
        or all(
            is_weight(item) or key.endswith("_extra_state")
            for key, item in zip(node["keys"], node["items"], strict=True)
        )
    )


def _mappings(node: Node, where: Where = ()) -> Iterator[tuple[Where, Node]]:
    """The mappings outside of optimizers, without what lies inside a state dict."""
    if is_subclass(node):
        return
    if tree.is_mapping(node) and not is_optimizer(node):
        yield where, node
    if not is_optimizer(node) and not is_state_dict(node):
        for key, child in tree.children(node):
            yield from _mappings(child, (*where, key))


@dataclass(frozen=True)
class Entry:
    """A state dict within a saved state."""

    where: Where
    node: Node

    @property
    def items(self) -> dict[str, Node]:
        return dict(zip(self.node["keys"], self.node["items"], strict=True))

    @property
    def metadata(self) -> Any:
        return tree.decode(self.node.get("metadata"))

    def names(self, strip: Iterable[str] = ()) -> Names:
        return normalized_names(self.node["keys"], self.node.get("wrappers"), strip)


def state_dicts(root: Node) -> list[Entry]:
    """Each state dict in a saved state, outside of its optimizers."""
    return [Entry(where, node) for where, node in _mappings(root) if is_state_dict(node)]


def find_weights(root: Node, key: object, owner: object, *, quiet: bool = False) -> Entry:
    """The entry that holds the model's weights. `owner` names the checkpoint in an error."""
    mappings = list(_mappings(root))
    candidates = [Entry(where, node) for where, node in mappings if is_state_dict(node)]
    listed = ", ".join(repr(path_text(each.where)) for each in candidates if each.where)
    argument = advice(python="`key`", command="--key")
    if key is not None:
        for where, node in mappings:
            if str(key) in (path_text(where), ".".join(map(str, where))) and _has_weights(node):
                return Entry(where, node)
        hint = f"The state dicts in it are {listed}." if listed else f"Leave {argument} out."
        raise NotFoundError(f"{owner} has no state dict under the key {key!r}. {hint}")
    if is_state_dict(root) or (tree.is_mapping(root) and "wrappers" in root):
        return Entry((), root)
    modules = [each for each in candidates if "wrappers" in each.node]
    top = {where: node for where, node in mappings if len(where) == 1}
    for name in MODEL_KEYS:
        # `params` may also be hyperparameters, with a tensor among them.
        suits = is_state_dict if name == "params" and modules else _has_weights
        if suits(top.get((name,))):
            return Entry((name,), top[name,])
    named = [each for each in candidates if any(part in MODEL_KEYS for part in each.where)]
    # A loss with class weights is a module too, but it has nothing to train.
    trained = [each for each in candidates if "no_parameters" not in each.node]
    likely = named or trained or candidates
    modules = [each for each in likely if "wrappers" in each.node]
    # A usual name below another key, as in `ema/params`, may hold an average and not the model.
    is_buried = not modules and all(each.where[0] not in MODEL_KEYS for each in named)
    if len(likely) == 1 and not (is_buried and any("wrappers" in each.node for each in trained)):
        return likely[0]
    if len(modules) == 1:
        if not quiet and any("metadata" in each.node for each in likely if each is not modules[0]):
            log.warning(
                "%s holds the weights of several models: %s. Taking %r, which was saved as a "
                "module; `key` chooses.",
                *(owner, listed, path_text(modules[0].where)),
            )
        return modules[0]
    if candidates:
        raise MismatchError(
            f"{owner} holds several state dicts: {listed}. Choose one with {argument}."
        )
    raise MismatchError(
        f"{owner} holds no state dict of weights. `load` returns what it does hold."
    )
