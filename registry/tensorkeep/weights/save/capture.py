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
from tensorkeep.weights import omega_conf
from tensorkeep.weights.live_state import (
    code_parts,
    is_optimizer_state,
    is_typed,
    is_typed_key,
    optimizer_behind,
)
from tensorkeep.weights.names.wrappers import all_modules, find_wrappers
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.tensor_subclasses import flattened, is_composite, memory_key
from tensorkeep.weights.type_notes import Notes, OptimizerNote

SMALL = 16 << 10
"""Tensors of fewer bytes share blobs, since a blob's hash and catalog rows would cost more."""
SHARDED = "is sharded across processes. Pass distributed=True to start_run on every rank"
_BUNDLE = 64 << 10
"""The size at which a shared blob is full. It is small, as one change stores the whole again."""
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@dataclass(slots=True)
class BlobGroup:
    """The tensors, of one dtype and device, whose bytes make one blob."""

    optimizer: bool
    size: int = 0
    tensors: list[torch.Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Captured:
    """A state that is ready to be copied: its tree, and its live tensors grouped by blob."""

    tree: Node
    tensors: list[Tensor]
    groups: list[BlobGroup]
    joint: set[int] = field(default_factory=set)
    """In one rank's share, the tensors that are sharded or replicated and not its own."""


@dataclass(slots=True)
class CapturedTensor:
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
    """Encodes a state as a tree, and collects its tensors in `found`, tied ones only once."""

    def __init__(self) -> None:
        self.found: list[CapturedTensor] = []
        self._indices: dict[Any, int] = {}
        self.in_optimizer = False
        self.expanding: list[tuple[Any, Where]] = []
        """The objects whose state is being encoded, the innermost last."""
        self._notes = Notes()
        self._optimizers: dict[Where, Any] = {}

    def encode_state(self, state: Any) -> Node:
        root = self.encode(state)
        # Parameters are looked up last, since a model may come after its optimizer in the state.
        for where, optimizer in self._optimizers.items():
            keys = (
                memory_key(each) for group in optimizer.param_groups for each in group["params"]
            )
            indices = [
                None if index is None or self.found[index].optimizer else index
                for index in map(self._indices.get, keys)
            ]
            self._notes.optimizers[where] = OptimizerNote(type(optimizer).__name__, indices)
        self._notes.attach(root)
        return root

    def key(self, key: Any, where: Where) -> Node:
        if type(key) is not int and is_typed(type(key)):
            self._notes.keys[where] = type(key).__name__
        return super().key(key, where)

    def foreign(self, value: Any, where: Where) -> Node | None:
        if isinstance(value, torch.Tensor):
            if type(value) is not torch.Tensor and _saves_its_parts(value):
                return self._composite(value, where)
            return self._tensor(value, where)
        if isinstance(value, np.ndarray):
            return self._array(value, where)
        if isinstance(value, torch.Size):
            return {"t": "Size", "v": list(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {"t": type(value).__name__, "v": _name(value)}
        if type(value) not in (dict, list, tuple):
            return self._object(value, where)
        return self._optimizer(value, where) if type(value) is dict else None

    def _composite(self, value: torch.Tensor, where: Where) -> Node:
        self.expanding.append((value, where))
        node = self.encode(flattened(value), where)
        self.expanding.pop()
        return node

    def _object(self, value: Any, where: Where) -> Node | None:
        if omega_conf.is_config(value):
            return self.encode(omega_conf.contents(value), where)
        if isinstance(value, Mapping) and (node := self._optimizer(value, where)):
            return node
        if (owner := stateful(value)) and not any(value is each for each, _ in self.expanding):
            self._notes.objects.setdefault(where, type(value).__name__)
            self.expanding.append((value, where))
            node = self.encode(owner.get(), where)
            self.expanding.pop()
            if isinstance(value, nn.Module) and tree.is_mapping(node):
                node["wrappers"] = find_wrappers(all_modules(value))
                if next(value.parameters(), None) is None:
                    node["no_parameters"] = True
            return node
        if is_typed(type(value)):
            self._notes.values[where] = type(value).__name__
        elif isinstance(value, set | frozenset):
            for member in filter(is_typed_key, value):
                self.key(member, (*where, member))
        elif callable(value) and self.expanding and not owner and not isinstance(value, Mapping):
            return self.encode(code_parts(value), where)
        return None

    def _optimizer(self, value: Mapping[Any, Any], where: Where) -> Node | None:
        """Note an optimizer's state, and mark it for slimming unless it is the root."""
        if not ("state" in value and "param_groups" in value):
            return None
        if self.expanding and is_optimizer_state(value):
            owner, start = self.expanding[-1]
            if optimizer := optimizer_behind(owner, value, where[len(start) :]):
                self._optimizers[where] = optimizer
        if not where:
            return None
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
        """The tensor's index in the manifest. Tied tensors share one."""
        index = len(self.found)
        if address := tensor.data_ptr():
            view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
            index = self._indices.setdefault((address, tensor.device, view), index)
        if index == len(self.found):
            entry = where[0] if len(where) > 1 else None
            self.found.append(CapturedTensor(tensor, self.in_optimizer, entry))
        elif not self.in_optimizer:
            self.found[index].optimizer = False
        return index


def _saves_its_parts(value: torch.Tensor) -> bool:
    return is_composite(value) and type(value).__name__ != "DTensor" and not value.is_nested


def _refuse_unusual(value: torch.Tensor, where: Where) -> None:
    """Raise for a kind of tensor that cannot be saved, and say what to do instead."""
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
    elif is_composite(value):
        what = f"is a {kind} that is sharded across processes. Save plain tensors"
    elif type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"is a {kind}, whose values only its own class can read. Save plain tensors"
    else:
        return
    raise InvalidInputError(f"{tree.describe(where)} {what}.")


def lay_out(found: list[CapturedTensor]) -> tuple[list[Tensor], list[BlobGroup]]:
    """Give each large tensor a blob of its own, and bundle small ones into shared blobs."""
    tensors: list[Tensor] = []
    groups: list[BlobGroup] = []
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
                groups.append(BlobGroup(each.optimizer))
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
    root = capturer.encode_state(state)
    return Captured(root, *lay_out(capturer.found))
