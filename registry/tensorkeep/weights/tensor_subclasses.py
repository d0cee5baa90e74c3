"""Tensors that are made of other tensors, such as torchao's, and say so by `__tensor_flatten__`.

One is stored as a dict of its inner tensors, after a description of the whole.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorkeep.weights.entries import SUBCLASS

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_composite(value: Any) -> bool:
    """Whether the value is a tensor subclass whose data lies in inner tensors."""
    return (
        type(value) not in PLAIN
        and isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and hasattr(value, "__tensor_flatten__")
    )


def is_flattened(value: Any) -> bool:
    """Whether the value is a dict that `flattened` made."""
    return isinstance(value, Mapping) and next(iter(value), None) == SUBCLASS


def flattened(tensor: Any) -> dict[str, Any]:
    """A composite tensor as a dict: its description, then its inner tensors by name."""
    names, context = tensor.__tensor_flatten__()
    description = {
        "class": type(tensor).__name__,
        "shape": [*tensor.shape],
        "stride": [*tensor.stride()],
        "context": context,
    }
    return {SUBCLASS: description} | {name: getattr(tensor, name) for name in names}


def unflattened(kind: Any, parts: Mapping[str, Any]) -> Any:
    inner = dict(parts)
    description = inner.pop(SUBCLASS)
    shape, stride = torch.Size(description["shape"]), tuple(description["stride"])
    return kind.__tensor_unflatten__(inner, description["context"], shape, stride)


def leaves(tensor: Any) -> Iterator[torch.Tensor]:
    """The tensors that hold its memory: itself, unless it is made of others."""
    if not is_composite(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from leaves(inner)


def memory_key(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """A key that is equal for tensors that view the same memory in the same way.

    It identifies a parameter with its entry in a state dict. None if the tensor has no memory.
    """
    if type(tensor) not in PLAIN:
        tensor = next(leaves(tensor), tensor)
        if torch.nn.parameter.is_lazy(tensor) or is_composite(tensor):
            return None
    if tensor.layout is not torch.strided or not (address := tensor.data_ptr()):
        return None
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return address, tensor.device, view


def is_dtensor(value: object) -> bool:
    # The module is slow to import, and no DTensor can exist unless it has been imported.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)
