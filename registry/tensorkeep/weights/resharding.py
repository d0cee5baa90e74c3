"""Restoring one rank of several, which reads only its own shards and its own values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tensorkeep.store import tree
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.cropping import Cropped
from tensorkeep.weights.entries import Entry
from tensorkeep.weights.into import ModuleLoad
from tensorkeep.weights.joining import saved_ranks, view_of
from tensorkeep.weights.live import parts_of
from tensorkeep.weights.loading import CPU, _Loader
from tensorkeep.weights.restoring import Restore
from tensorkeep.weights.shards import is_dtensor, shard_of
from tensorkeep.weights.stateful import RandomState, stateful
from tensorkeep.weights.stored import Stored
from tensorkeep.weights.transfer import dtype_named, transfer


def _local(stored: Cropped, index: int, target: Any, name: str) -> tuple[int, torch.Tensor]:
    shard = shard_of(target, name)
    return stored.crop(index, shard.start, shard.local.shape), shard.local


class _ModuleWithoutShards(ModuleLoad):
    """Checks the whole module, and loads what `take_shards` has left."""

    def take_shards(self) -> list[tuple[str, Node, Any]]:
        pairs = self._match.pairs
        keys = [key for key in pairs if is_dtensor(self._own[key])]
        # Elsewhere load hooks may mend a difference, but they would need whole tensors.
        if self._differences and any(map(is_dtensor, self._own.values())):
            raise self._mismatch(self._differences)
        return [(key, self._items[pairs.pop(key)], self._own[key]) for key in keys]

    @property
    def rest(self) -> list[Node]:
        saved = (*self._match.pairs.values(), *self._match.unexpected)
        return [self._items[key] for key in saved]


class _ShardLoader(_Loader):
    def __init__(self, stored: Stored, made: Mapping[int, torch.Tensor]) -> None:
        super().__init__(stored, CPU, None)
        self._made = made

    def value(self, node: Node) -> Any:
        made = self._made.get(id(node))
        return super().value(node) if made is None else made


class RankRestore(Restore):
    _stored: Cropped

    def __init__(self, stored: Stored, state: Any, rank: int) -> None:
        root = stored.manifest.tree
        self._is_new_rank = rank >= saved_ranks(root)
        self._made: dict[int, torch.Tensor] = {}
        """By the `id` of their nodes, new DTensors for the values that are replaced."""
        self._unfilled: list[tuple[int, torch.Tensor]] = []
        view = replace(stored, manifest=replace(stored.manifest, tree=view_of(root, rank)))
        super().__init__(Cropped.of(view), state)

    def _plan(self, value: Any, node: Node, where: Where, put: Any) -> None:
        # With the generators of rank 0, a new rank would repeat its dropout and augmentation.
        if not (self._is_new_rank and isinstance(value, RandomState)):
            super()._plan(value, node, where, put)

    def _load_module(self, module: nn.Module, entry: Entry) -> None:
        load = _ModuleWithoutShards(self._stored, entry, module, strict=True)
        for key, node, target in load.take_shards():
            self._load_in_place(target, node, (*entry.where, key))
        if rest := load.rest:
            self._modules.append(load)
            self._in_place.append(rest)

    def _load_in_place(self, target: torch.Tensor, node: Node, where: Where) -> None:
        if is_dtensor(target):
            self._tensors.append(_local(self._stored, node["index"], target, tree.describe(where)))
        else:
            super()._load_in_place(target, node, where)

    def _replace(self, value: Any, node: Node, where: Where, put: Any) -> None:
        if isinstance(value, torch.optim.Optimizer):
            likes = self._like_parameters(value, node)
        else:
            owner = stateful(value)
            likes = _like_now(owner.get() if owner else value, node)
        for each, like in likes:
            self._make(each, like, where)
        super()._replace(value, node, where, put)

    def _like_parameters(self, optimizer: Any, node: Node) -> Iterator[tuple[Node, Any]]:
        """A fresh optimizer has no state to go by, so that of each parameter is sharded like it."""
        parts = dict(tree.children(node))
        states = dict(tree.children(parts["state"]))
        for (_, saved), own in zip(
            tree.children(parts["param_groups"]), optimizer.param_groups, strict=True
        ):
            names = tree.decode(dict(tree.children(saved))["params"])
            for name, parameter in zip(names, own["params"], strict=True):
                if is_dtensor(parameter):
                    for where, each in entries.walk(states.get(name)):
                        if entries.is_tensor(each) and where != ("step",):
                            yield each, parameter

    def _make(self, node: Node, like: Any, where: Where) -> None:
        from torch.distributed.tensor import empty

        saved = self._stored.manifest.tensors[node["index"]]
        if saved.shape == [*like.shape]:
            made = self._made[id(node)] = empty(
                saved.shape,
                dtype=dtype_named(saved.dtype),
                device_mesh=like.device_mesh,
                placements=like.placements,
            )
            self._unfilled.append(_local(self._stored, node["index"], made, tree.describe(where)))

    def _load_values(self, nodes: list[Node]) -> list[Any]:
        loader = _ShardLoader(self._stored, self._made)
        values = [loader.decode(node) for node in nodes]
        loader.fill()
        transfer(self._stored, self._unfilled)
        return values


def _like_now(value: Any, node: Node) -> Iterator[tuple[Node, Any]]:
    """The saved tensors in whose places `value` has DTensors."""
    if is_dtensor(value):
        if entries.is_tensor(node):
            yield node, value
    elif parts := parts_of(value):
        saved = dict(tree.children(node))
        for key, part in parts:
            yield from _like_now(part, saved.get(key))
