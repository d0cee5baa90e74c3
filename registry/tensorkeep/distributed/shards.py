"""One rank's share of a state: its shards, its own values, and on rank 0 what is replicated."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorkeep.errors import InvalidInputError
from tensorkeep.store import tree
from tensorkeep.store.manifest import Tensor
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights import entries
from tensorkeep.weights.save.capture import SMALL, Captured, Capturer, lay_out
from tensorkeep.weights.tensor_subclasses import is_dtensor


class Shard(NamedTuple):
    """The box at `start` of a tensor whose shape is `whole`."""

    local: torch.Tensor
    start: list[int]
    whole: list[int]


def shard_of(tensor: Any, name: str) -> Shard:
    """This rank's part of a DTensor, in the same memory."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise InvalidInputError(
            f"{name} is a DTensor of partial sums. Redistribute it to Shard or Replicate first."
        )
    local = tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local
    return Shard(local, [*tensor.__create_chunk_list__()[0].offsets], [*tensor.shape])


def _is_first_replica(tensor: Any) -> bool:
    """Whether this rank is the first of those that hold the same shard, and writes it."""
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        at and placement.is_replicate()
        for at, placement in zip(coordinate, tensor.placements, strict=True)
    )


class ShardCapturer(Capturer):
    """A `Capturer` that also takes DTensors and `Shard`s, of which it keeps the local part."""

    def __init__(self) -> None:
        super().__init__()
        self.shards: dict[int, Shard] = {}
        self.unwritten: set[int] = set()
        """The tensors that another rank writes."""

    def foreign(self, value: Any, where: Where) -> Node | None:
        if isinstance(value, Shard):
            node = self._tensor(value.local, where)
            self.shards[node["index"]] = value
            return node
        if is_dtensor(value):
            return self._dtensor(value, where)
        if isinstance(value, nn.Module):
            _refuse_flat_parameters(value, where)
        return super().foreign(value, where)

    def _dtensor(self, value: Any, where: Where) -> Node:
        node = self.encode(shard_of(value, tree.describe(where)), where)
        if not _is_first_replica(value):
            self.unwritten.add(node["index"])
        if value.requires_grad:
            node["requires_grad"] = True
        if isinstance(value, nn.Parameter):
            node["parameter"] = True
        return node

    def captured(self, root: Node) -> Captured:
        """Lay out the share. Tensors have their whole shapes, but only this rank's pieces."""
        shapes = {index: [*self.found[index].tensor.shape] for index in self.unwritten}
        for index in self.unwritten:
            self.found[index].tensor = self.found[index].tensor.new_empty(0)
        tensors, groups = lay_out(self.found)
        for index, shape in shapes.items():
            tensors[index] = tensors[index]._replace(shape=shape)
        for index, shard in self.shards.items():
            tensors[index] = _placed(tensors[index], shard)
        return Captured(root, tensors, groups)


def _placed(local: Tensor, shard: Shard) -> Tensor:
    """Describe a local tensor as one piece of the whole."""
    if local.shape == shard.whole:
        return local
    pieces = [piece._replace(start=shard.start, shape=local.shape) for piece in local.pieces]
    return local._replace(shape=shard.whole, memory_format=None, pieces=pieces)


def _refuse_flat_parameters(module: nn.Module, where: Where) -> None:
    if any(type(each).__name__ == "FullyShardedDataParallel" for each in module.modules()):
        raise InvalidInputError(
            f"{tree.describe(where)} is wrapped in FullyShardedDataParallel, whose shards do not "
            "say where they belong. Use fully_shard, or dcp.save with tensorkeep.integrations.dcp."
        )


def _replicated(node: Node, capturer: ShardCapturer) -> Iterator[int]:
    """The tensors of modules, optimizers and state dicts, which every rank is taken to share."""

    def is_weight(index: int) -> bool:
        tensor = capturer.found[index].tensor
        return index in capturer.shards or (tensor.is_floating_point() and tensor.nbytes >= SMALL)

    # A sampler's state may be a dict of tensors too, but not of large floating-point ones.
    if tree.is_mapping(node) and (
        node.keys() & {"wrappers", "metadata", "optimizer"}
        or (entries.is_state_dict(node) and any(map(is_weight, entries.tensor_indices(node))))
    ):
        yield from entries.tensor_indices(node)
    else:
        for _, child in tree.children(node):
            yield from _replicated(child, capturer)


def capture_share(state: Any, rank: int) -> Captured:
    capturer = ShardCapturer()
    root = capturer.encode_state(state)
    replicated = set(_replicated(root, capturer)) - capturer.shards.keys()
    if rank:
        capturer.unwritten |= replicated
    captured = capturer.captured(root)
    captured.joint.update(replicated, capturer.shards)
    return captured
