"""Lining up the weights of several checkpoints by name. No tensor is read."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkeep.errors import MismatchError, advice
from tensorkeep.store import tree
from tensorkeep.store.tree import Node
from tensorkeep.weights import entries
from tensorkeep.weights.average.mean import can_average
from tensorkeep.weights.entries import Entry, find_weights
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.type_notes import Notes


@dataclass(frozen=True)
class Alignment:
    """The inputs, renumbered so that a weight has one index in all of them and in the result."""

    tree: Node
    """The result's."""
    inputs: list[StoredCheckpoint]
    """After its weights, the last has its other tensors, such as those of extra state."""
    averaged: list[int]
    packed: dict[int, str]
    """The parts of quantized and sparse weights, which have no mean, with their names."""


class _Weight(NamedTuple):
    """A tensor of a state dict, or one part of a quantized or sparse one."""

    node: Node
    packed: bool
    form: str
    """What must be the same in all inputs, as an error spells it."""


def _kind(dtype: str) -> str:
    if dtype.startswith("complex"):
        return "complex"
    return "float" if can_average(dtype) else "integer"


def _weights(stored: StoredCheckpoint, entry: Entry) -> Iterator[tuple[str, _Weight]]:
    items = entry.items
    for saved, name in entry.names().keys.items():
        if name.endswith("_extra_state") or not entries.is_weight(items[saved]):
            yield name, _Weight(None, False, "extra state")
            continue
        for inner, node in entries.walk(items[saved]):
            if entries.is_tensor(node):
                tensor = stored.manifest.tensors[node["index"]]
                packed = bool(inner) or tensor.dtype.startswith("float4")
                kind = tensor.dtype if packed else _kind(tensor.dtype)
                part = f"{name} (part {entries.path_text(inner)})" if inner else name
                yield part, _Weight(node, packed, f"{kind} {tensor.shape}")


def _check(
    stored: StoredCheckpoint,
    own: dict[str, _Weight],
    last: StoredCheckpoint,
    wanted: dict[str, _Weight],
) -> None:
    lines = []
    for name in wanted | own:
        first, second = (side[name].form if name in side else "missing" for side in (own, wanted))
        if first != second:
            lines.append(f"  {name}: {first} in the first, {second} in the second\n")
    if lines:
        raise MismatchError(
            f"{stored.checkpoint} and {last.checkpoint} cannot be averaged:\n{''.join(lines)}"
            "Name checkpoints of one architecture, or choose another entry of their states with "
            f"{advice(python='`key`', command='--key')}."
        )


def _only(stored: StoredCheckpoint, indices: Iterable[int]) -> StoredCheckpoint:
    """The checkpoint with these tensors, in this order. The rest of its manifest can be freed."""
    tensors = [stored.manifest.tensors[index] for index in indices]
    return replace(stored, manifest=replace(stored.manifest, tree=None, tensors=tensors))


def _rooted(entry: Entry, notes: Notes) -> Node:
    """A tree of nothing but the entry, under its own keys, so that the same `key` finds it."""
    root = {name: value for name, value in entry.node.items() if name != "notes"}
    for key in reversed(entry.where):
        root = {"t": "dict", "keys": [tree.encode(key)], "items": [root]}
    values, keys, objects = (
        {where: kind for where, kind in table.items() if where[: len(entry.where)] == entry.where}
        for table in (notes.values, notes.keys, notes.objects)
    )
    Notes(values, keys, objects).attach(root)
    return root


def align(
    earlier: Iterable[tuple[StoredCheckpoint, str | None]],
    last: StoredCheckpoint,
    last_key: str | None,
) -> Alignment:
    """Raises MismatchError unless all fit the last. `earlier` is drawn one at a time."""
    entry = deepcopy(find_weights(last.manifest.tree, last_key, last.checkpoint))
    wanted = dict(_weights(last, entry))
    names = [name for name, weight in wanted.items() if weight.node]
    inputs = []
    # For each name, the position of the first one that it is tied to in every input.
    ties = _firsts(wanted[name].node["index"] for name in names)
    for stored, key in earlier:
        own = dict(_weights(stored, find_weights(stored.manifest.tree, key, stored.checkpoint)))
        _check(stored, own, last, wanted)
        indices = [own[name].node["index"] for name in names]
        ties = _firsts(zip(ties, indices, strict=True))
        inputs.append(_only(stored, indices))

    places = {place: index for index, place in enumerate(dict.fromkeys(ties))}
    distinct = [(names[place], wanted[names[place]]) for place in places]
    sources = [weight.node["index"] for _, weight in distinct]
    renumbered = {id(wanted[name].node): places[tie] for name, tie in zip(names, ties, strict=True)}
    for _, node in entries.walk(entry.node):
        if id(node) in renumbered:
            node["index"] = renumbered[id(node)]
        elif type(node) is dict and "index" in node:
            sources.append(node["index"])
            node["index"] = len(sources) - 1
    inputs = [*(_only(each, places) for each in inputs), _only(last, sources)]
    tensors = inputs[-1].manifest.tensors
    packed = {index: name for index, (name, weight) in enumerate(distinct) if weight.packed}
    averaged = [i for i in places.values() if i not in packed and can_average(tensors[i].dtype)]
    return Alignment(_rooted(entry, last.notes), inputs, averaged, packed)


def _firsts(values: Iterable[object]) -> list[int]:
    """For each value, the position at which it first occurs."""
    seen: dict[object, int] = {}
    return [seen.setdefault(value, position) for position, value in enumerate(values)]
