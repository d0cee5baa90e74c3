"""From a live state to its tree and the layout of its tensors in blobs. No bytes are copied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorkeep.errors import InvalidInputError
from tensorkeep.store import tree
from tensorkeep.store.manifest import Piece, Tensor
from tensorkeep.store.tree import Node, Where
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.wrappers import all_modules, find_wrappers

SMALL = 16 << 10
"""Tensors below this share blobs, since a hash and two rows cost more than their bytes."""
SHARDED = "is sharded across processes. Pass distributed=True to start_run on every rank"
_BUNDLE = 64 << 10
"""Small, since frozen tensors are stored again with a changed one that shares their blob."""
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@dataclass(slots=True)
class Group:
    """The tensors, of one dtype and device, whose bytes make one blob."""

    optimizer: bool
    size: int = 0
    tensors: list[torch.Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Captured:
    tree: Node
    tensors: list[Tensor]
    groups: list[Group]
    joint: set[int] = field(default_factory=set)
    """In one rank's share, the tensors that are sharded or replicated and not its own."""


@dataclass(slots=True)
class _Found:
    tensor: torch.Tensor
    optimizer: bool
    entry: Any
    """The top-level key. Bundles do not cross it, so that reading weights reads nothing else."""


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _memory_format(tensor: torch.Tensor) -> str | None:
    if tensor.is_contiguous():
        return None
    formats = (torch.channels_last, torch.channels_last_3d)
    return next((_name(each) for each in formats if tensor.is_contiguous(memory_format=each)), None)


class Capturer(tree.Encoder):
    def __init__(self) -> None:
        self.found: list[_Found] = []
        self._indices: dict[Any, int] = {}
        self.in_optimizer = False
        self._expanding: list[int] = []

    def foreign(self, value: Any, where: Where) -> Node | None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, where)
        if isinstance(value, np.ndarray):
            return self._array(value, where)
        if isinstance(value, torch.Size):
            return {"t": "Size", "v": list(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {"t": type(value).__name__, "v": _name(value)}
        if isinstance(value, Mapping) and "state" in value and "param_groups" in value and where:
            return self._optimizer(value, where)
        if (owner := stateful(value)) and id(value) not in self._expanding:
            self._expanding.append(id(value))
            node = self.encode(owner.get(), where)
            self._expanding.pop()
            if isinstance(value, nn.Module) and tree.is_mapping(node):
                node["wrappers"] = find_wrappers(all_modules(value))
            return node
        return None

    def _optimizer(self, value: Mapping[Any, Any], where: Where) -> Node:
        outer, self.in_optimizer = self.in_optimizer, True
        node = self._mapping(value, where) | {"optimizer": True}
        self.in_optimizer = outer
        return node

    def _array(self, value: np.ndarray[Any, Any], where: Where) -> Node:
        if value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
            raise InvalidInputError(
                f"{tree.describe(where)} is a NumPy array of objects or with a mask, which cannot "
                "be saved without pickle. Convert it with .tolist()."
            )
        flat = np.require(np.asarray(value), requirements=["C", "W"]).reshape(-1)
        raw = torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8))
        dtype = tree.encode(np.lib.format.dtype_to_descr(value.dtype))
        shape = list(value.shape)
        return {"t": "ndarray", "index": self._index(raw, where), "dtype": dtype, "shape": shape}

    def _tensor(self, value: torch.Tensor, where: Where) -> Node:
        if (
            type(value) is not torch.Tensor
            or value.is_meta
            or value.is_quantized
            or value.is_nested
        ):
            _refuse_unusual(value, where)
        tensor = value.detach() if value.requires_grad else value
        if type(tensor) is not torch.Tensor:
            tensor = tensor.as_subclass(torch.Tensor).detach()
        node: dict[str, Node]
        if tensor.layout is torch.strided:
            node = {"t": "tensor", "index": self._index(tensor, where)}
        else:
            node = self._sparse(tensor, where)
        if value.requires_grad:
            node["requires_grad"] = True
        if type(value) is not torch.Tensor and isinstance(value, nn.Parameter):
            node["parameter"] = True
        return node

    def _sparse(self, tensor: torch.Tensor, where: Where) -> Node:
        if tensor.layout not in _SPARSE_PARTS:
            raise InvalidInputError(
                f"{tree.describe(where)} has the layout {tensor.layout}. Save its .to_dense()."
            )
        parts = [getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout]]
        return {
            "t": "sparse",
            "layout": _name(tensor.layout),
            "shape": list(tensor.shape),
            "coalesced": tensor.is_sparse and tensor.is_coalesced(),
            "items": [self._tensor(part, where) for part in parts],
        }

    def _index(self, tensor: torch.Tensor, where: Where) -> int:
        index = len(self.found)
        if address := tensor.data_ptr():
            view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
            index = self._indices.setdefault((address, tensor.device, view), index)
        if index == len(self.found):
            entry = where[0] if len(where) > 1 else None
            self.found.append(_Found(tensor, self.in_optimizer, entry))
        elif not self.in_optimizer:
            self.found[index].optimizer = False
        return index


def _refuse_unusual(value: torch.Tensor, where: Where) -> None:
    kind = type(value).__name__
    if kind == "DTensor":
        what = SHARDED
    elif kind == "ShardedTensor":
        what = (
            "is a ShardedTensor. Pass distributed=True to start_run on every rank, and use "
            "fully_shard, or dcp.save with tensorkeep.integrations.dcp"
        )
    elif nn.parameter.is_lazy(value):
        what = "belongs to a lazy module that has not run yet. Run one batch first"
    elif value.is_meta:
        what = "is on the meta device and has no values. Materialize the model first"
    elif value.is_quantized or value.is_nested:
        what = "is a quantized or nested tensor. Save plain tensors, such as its .dequantize()"
    elif type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"is a {kind}, whose values only its own class can read. Save plain tensors"
    else:
        return
    raise InvalidInputError(f"{tree.describe(where)} {what}.")


def lay_out(found: list[_Found]) -> tuple[list[Tensor], list[Group]]:
    tensors: list[Tensor] = []
    groups: list[Group] = []
    bundles: dict[Any, int] = {}
    dtypes: dict[torch.dtype, str] = {}
    for each in found:
        tensor, size, pieces = each.tensor, each.tensor.nbytes, []
        if size:
            number = len(groups)
            if size < SMALL:
                kind = (each.entry, each.optimizer, tensor.dtype, tensor.device)
                if kind not in bundles or groups[bundles[kind]].size >= _BUNDLE:
                    bundles[kind] = number
                number = bundles[kind]
            if number == len(groups):
                groups.append(Group(each.optimizer))
            group = groups[number]
            pieces.append(Piece(number, group.size))
            group.tensors.append(tensor)
            group.size += size
        dtype = dtypes.get(tensor.dtype) or dtypes.setdefault(tensor.dtype, _name(tensor.dtype))
        tensors.append(
            Tensor(dtype, tensor.itemsize, [*tensor.shape], _memory_format(tensor), pieces)
        )
    return tensors, groups


def capture(state: Any) -> Captured:
    capturer = Capturer()
    root = capturer.encode(state)
    return Captured(root, *lay_out(capturer.found))
