"""Restoring one rank of several, which reads only its own shards and its own values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from tensorkeep.distributed.join import saved_ranks, view_of
from tensorkeep.distributed.shards import shard_of
from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.entries import Entry
from tensorkeep.weights.live_state import is_optimizer_state, optimizer_behind, parts_of
from tensorkeep.weights.load.crop import CroppedCheckpoint
from tensorkeep.weights.load.in_place import FillTarget
from tensorkeep.weights.load.into_module import ModuleLoad
from tensorkeep.weights.load.into_state import Restore
from tensorkeep.weights.load.into_tensors import dtype_named, transfer
from tensorkeep.weights.load.new_state import CPU, StateDecoder
from tensorkeep.weights.load.parameter_order import flat
from tensorkeep.weights.load.retype import state_of
from tensorkeep.weights.stateful import RandomState, stateful
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint
from tensorkeep.weights.tensor_subclasses import is_dtensor
from tensorkeep.weights.type_notes import plain_key


class _Outline(tree.Decoder):
    """Decodes without reading: a tensor is just its shape."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._tensors = stored.manifest.tensors

    def value(self, node: Node) -> Any:
        return None if type(node) is dict and node["t"] == "sparse" else super().value(node)

    def foreign(self, node: dict[str, Node]) -> Any:
        is_tensor = entries.is_tensor(node)
        return SimpleNamespace(shape=self._tensors[node["index"]].shape) if is_tensor else None


class _ShardDecoder(StateDecoder):
    """Decodes as usual, except for the nodes for which a DTensor has been made."""

    def __init__(self, stored: StoredCheckpoint, made: Mapping[int, torch.Tensor]) -> None:
        super().__init__(stored, CPU, None)
        self._made = made

    def value(self, node: Node) -> Any:
        made = self._made.get(id(node))
        return super().value(node) if made is None else made


class RankRestore(Restore):
    """A `Restore` of one rank's view, which fills each DTensor with its local shard."""

    _stored: CroppedCheckpoint

    def __init__(self, stored: StoredCheckpoint, state: Any, rank: int) -> None:
        root = stored.manifest.tree
        self._is_new_rank = rank >= saved_ranks(root)
        self._made: dict[int, torch.Tensor] = {}
        """By the `id` of their nodes, new DTensors for the values that are replaced."""
        self._unfilled: list[FillTarget] = []
        view = replace(stored, manifest=replace(stored.manifest, tree=view_of(root, rank)))
        super().__init__(CroppedCheckpoint.of(view), state)
        # This needs the finished plan, which tells which saved parameter is which live one.
        for live, node, where, _ in self._values:
            for each, like in self._likes(live, node, where):
                self._make(each, like, where)

    def _plan(self, value: Any, node: Node, where: Where, put: Any) -> None:
        # With the generators of rank 0, a new rank would repeat its dropout and augmentation.
        if not (self._is_new_rank and isinstance(value, RandomState)):
            super()._plan(value, node, where, put)

    def _module_load(self, module: nn.Module, entry: Entry) -> ModuleLoad:
        load = ModuleLoad(self._stored, entry, module, strict=True)
        for key, target, node in load.sharded_entries():
            self._load_in_place(target, node, (*entry.where, key))
        return load

    def _local(self, node: Node, dtensor: Any, where: Where) -> FillTarget:
        """This rank's box of a saved tensor, and the local tensor of `dtensor` that takes it."""
        shard = shard_of(dtensor, tree.describe(where))
        return self._stored.crop(node["index"], shard.start, shard.local.shape), shard.local

    def _load_in_place(self, target: torch.Tensor, node: Node, where: Where) -> None:
        if is_dtensor(target) and entries.is_tensor(node) and not target.is_meta:
            self._tensors.append(self._local(node, target, where))
        else:
            super()._load_in_place(target, node, where)

    def _likes(
        self, value: Any, node: Node, where: Where, owner: Any = None, path: Where = ()
    ) -> Iterator[tuple[Node, Any]]:
        """The saved tensors that must become DTensors, each with a DTensor to shard it like."""
        if is_dtensor(value):
            if entries.is_tensor(node):
                yield node, value
        elif not (saved := dict(tree.children(node))):
            return
        elif stateful(value) and value is not owner:
            yield from self._likes(state_of(value), node, where, value)
        elif is_optimizer_state(value) and (optimizer := optimizer_behind(owner, value, path)):
            yield from self._like_parameters(optimizer, node, where)
        else:
            for key, part in parts_of(value):
                key = plain_key(key)
                yield from self._likes(part, saved.get(key), (*where, key), owner, (*path, key))

    def _like_parameters(
        self, optimizer: Any, node: Node, where: Where
    ) -> Iterator[tuple[Node, Any]]:
        """Shard each parameter's state like the parameter: a new optimizer has none."""
        parameters = flat(optimizer.param_groups)
        if not any(map(is_dtensor, parameters)):
            return
        if not is_optimizer_state(outline := _Outline(self._stored).decode(node)):
            return
        states = dict(tree.children(dict(tree.children(node))["state"]))
        keys = flat(outline["param_groups"])
        order = self._retyper.order(outline, optimizer, where)
        for position, parameter in zip(order, parameters, strict=True):
            if is_dtensor(parameter):
                for inner, each in entries.walk(states.get(keys[position])):
                    if entries.is_tensor(each) and inner != ("step",):
                        yield each, parameter

    def _make(self, node: Node, like: Any, where: Where) -> None:
        """Make an empty DTensor for the node, sharded as `like` is, if their shapes agree."""
        from torch.distributed.tensor import empty

        saved = self._stored.manifest.tensors[node["index"]]
        if saved.shape == [*like.shape]:
            made = self._made[id(node)] = empty(
                saved.shape,
                dtype=dtype_named(saved.dtype),
                device_mesh=like.device_mesh,
                placements=like.placements,
            )
            self._unfilled.append(self._local(node, made, where))

    def _load_values(self, nodes: list[Node]) -> list[Any]:
        values = _ShardDecoder(self._stored, self._made).load(nodes)
        transfer(self._stored, self._unfilled)
        return values
