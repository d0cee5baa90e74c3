"""From a stored checkpoint to new Python values and tensors."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorkeep.errors import InvalidInputError
from tensorkeep.store import tree
from tensorkeep.store.tree import Node
from tensorkeep.weights.entries import find_weights, is_optimizer
from tensorkeep.weights.load.into_tensors import dtype_named, empty_like_saved, transfer
from tensorkeep.weights.stored_checkpoint import Span, StoredCheckpoint

CPU = torch.device("cpu")


class StateDecoder(tree.Decoder):
    """Decodes nodes with empty tensors in place, then reads all their bytes at once."""

    def __init__(
        self, stored: StoredCheckpoint, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._stored = stored
        self._device = device
        self._dtype = dtype
        self._slimmed = stored.checkpoint.slimmed
        self._tensors: dict[int, torch.Tensor] = {}
        self._parameters: dict[int, nn.Parameter] = {}
        self._arrays: list[Span] = []

    def omits(self, node: Node) -> bool:
        return self._slimmed and is_optimizer(node)

    def value(self, node: Node) -> Any:
        if type(node) is dict and node["t"] in ("tensor", "sparse"):
            return self._tensor(node) if node["t"] == "tensor" else self._sparse(node)
        return super().value(node)

    def foreign(self, node: dict[str, Node]) -> Any:
        match node["t"]:
            case "ndarray":
                return self._array(node)
            case "Size":
                return torch.Size(node["v"])
            case "dtype":
                return dtype_named(node["v"])
            case "device":
                return torch.device(node["v"])
        return super().foreign(node)

    def _tensor(self, node: Node) -> torch.Tensor:
        index = node["index"]
        if (tensor := self._tensors.get(index)) is None:
            saved = self._stored.manifest.tensors[index]
            tensor = self._tensors[index] = empty_like_saved(saved, self._device, self._dtype)
        if "parameter" in node:
            parameter = nn.Parameter(tensor, "requires_grad" in node)
            return self._parameters.setdefault(index, parameter)
        return tensor.detach().requires_grad_() if "requires_grad" in node else tensor

    def _sparse(self, node: Node) -> torch.Tensor:
        *indices, values = StateDecoder(self._stored, self._device, self._dtype).load(node["items"])
        options: dict[str, Any] = {"size": node["shape"], "check_invariants": True}
        try:
            if node["layout"] == "sparse_coo":
                options["is_coalesced"] = node["coalesced"]
                tensor = torch.sparse_coo_tensor(indices[0], values, **options)
            else:
                options["layout"] = vars(torch)[node["layout"]]
                tensor = torch.sparse_compressed_tensor(indices[0], indices[1], values, **options)
        except RuntimeError as error:
            raise ValueError(f"a sparse tensor's parts do not fit: {error}") from error
        if "parameter" in node:
            return nn.Parameter(tensor, "requires_grad" in node)
        return tensor.requires_grad_("requires_grad" in node)

    def _array(self, node: Node) -> np.ndarray[Any, Any]:
        dtype = np.lib.format.descr_to_dtype(tree.decode(node["dtype"]))
        raw = np.empty(self._stored.manifest.tensors[node["index"]].size, np.uint8)
        if dtype.hasobject:
            raise ValueError("an array of objects")
        self._arrays.append(Span(node["index"], 0, raw.data))
        return np.ndarray(node["shape"], dtype, raw)

    def load(self, nodes: Iterable[Node]) -> list[Any]:
        values = [self.decode(node) for node in nodes]
        transfer(self._stored, self._tensors.items())
        self._stored.fill(self._arrays)
        return values


def load_nodes(stored: StoredCheckpoint, nodes: Iterable[Node]) -> list[Any]:
    """The values of some nodes of the checkpoint's tree, on the CPU. Nothing else is read."""
    return StateDecoder(stored, CPU, None).load(nodes)


def load_state(stored: StoredCheckpoint, device: torch.device = CPU) -> Any:
    return StateDecoder(stored, device, None).load([stored.manifest.tree])[0]


def floating_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Check the `dtype` argument of `weights`, which is a dtype or its name."""
    found = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise InvalidInputError(
            f"`dtype` is what floating-point weights become, such as torch.bfloat16; got {dtype!r}."
        )
    return found


def load_weights(
    stored: StoredCheckpoint,
    device: torch.device,
    dtype: torch.dtype | None,
    key: str | None,
    strip: Iterable[str],
) -> OrderedDict[str, Any]:
    """The model's state dict, with normalized names."""
    entry = find_weights(stored.manifest.tree, key, stored.checkpoint)
    names, items = entry.names(strip), entry.items
    values = StateDecoder(stored, device, dtype).load([items[saved] for saved in names.keys])
    weights = OrderedDict(zip(names.keys.values(), values, strict=True))
    if (metadata := entry.metadata) is not None:
        weights._metadata = names.metadata(metadata)  # type: ignore[attr-defined]
    return weights
