"""Rebuild the tensors of a torch.save file on the CPU, checking each claim against its storage."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorkeep.formats.budget import Budget, UnreadableError
from tensorkeep.formats.pickled_values import PlainCall

_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Untyped": torch.uint8,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
}
_COMPRESSED = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


def storage_dtype(class_name: str) -> torch.dtype:
    return _STORAGES[class_name.rpartition(".")[2].removesuffix("Storage").lstrip("_")]


class PickledTensors:
    """The storages and tensors of one file. Tensors that were tied come back as one object."""

    def __init__(self, read: Callable[[str, int], torch.Tensor], file_size: int) -> None:
        self._read = read
        self._budget = Budget(file_size, "tensors")
        self._bytes: dict[str, torch.Tensor] = {}
        self._storages: dict[tuple[Any, ...], torch.Tensor] = {}
        self._flat: set[int] = set()
        self._views: dict[tuple[Any, ...], torch.Tensor] = {}

    def storage(self, persistent_id: tuple[Any, ...]) -> torch.Tensor:
        """A storage, as a flat tensor."""
        match persistent_id:
            case ("storage", str(kind), str(key) | int(key), _, int(count)):
                start, length = 0, count
            case ("storage", str(kind), str(key) | int(key), _, int(count), view):
                _, start, length = view or (None, 0, count)
            case _:
                raise ValueError("a storage is not described as torch.save would")
        dtype = storage_dtype(kind)
        if str(key) not in self._bytes:
            self._bytes[str(key)] = self._read(str(key), count * dtype.itemsize)
        identity = (str(key), dtype, *_counts((start, length)))
        if identity not in self._storages:
            data = _as(self._bytes[str(key)], dtype)[start : start + length]
            self._budget.spend(data.nbytes)
            self._storages[identity] = data
            self._flat.add(id(data))
        return self._storages[identity]

    def make(self, call: PlainCall) -> Any:
        """The tensor that a call gives, or NotImplemented if it is no such call."""
        args = call.args
        match call.name.removeprefix("torch._utils.").removeprefix("torch._tensor."):
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._view(args[:4], args[0].dtype, *args[6:7])
            case "_rebuild_tensor_v3":
                return self._view(args[:4], *args[6:8])
            case (
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor"
            ):
                return args[0]
            case "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable":
                return (args or call.state)[0]
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                # A tensor with attributes, or of a subclass: (function, class, arguments, state).
                if "_rebuild_from_type" in args[0] or not isinstance(args[2], tuple):
                    return NotImplemented
                return self.make(PlainCall(args[0], list(args[2]), None, [], []))
            case "_rebuild_sparse_tensor":
                return _sparse(*args)
            case "_rebuild_meta_tensor_no_storage":
                raise UnreadableError("was saved from the meta device and holds no weights there")
        return NotImplemented

    def _view(self, where: list[Any], dtype: torch.dtype, flags: Any = None) -> torch.Tensor:
        """A tensor from (storage, offset, shape, strides), checked to lie in the storage."""
        storage, offset, shape, strides = where
        shape, strides, (offset,) = _counts(shape), _counts(strides), _counts((offset,))
        conjugate, negative = (bool((flags or {}).get(flag)) for flag in ("conj", "neg"))
        identity = (id(storage), dtype, offset, shape, strides, conjugate, negative)
        if identity in self._views:
            return self._views[identity]
        if id(storage) not in self._flat:
            raise ValueError("a tensor has no storage")

        flat = _as(storage, dtype)
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if 0 in shape:
            tensor = torch.empty(shape, dtype=dtype)
        elif last >= len(flat):
            raise ValueError("a tensor reaches past its storage")
        else:
            self._budget.spend(math.prod(shape) * dtype.itemsize)
            tensor = flat.as_strided(shape, strides, int(flat.storage_offset()) + offset)
        if conjugate:
            tensor = tensor.conj().resolve_conj()
        self._views[identity] = tensor = -tensor if negative else tensor
        return tensor


def _as(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        raise ValueError("a plain tensor claims a quantized type")
    return flat.view(dtype) if len(flat) else torch.empty(0, dtype=dtype)


def _counts(values: Any) -> tuple[int, ...]:
    """A shape or strides from the file, checked to be a few non-negative integers."""
    if not isinstance(values, tuple | list) or len(values) > 64:
        raise ValueError("a tensor's shape is not a short list")
    if not all(isinstance(n, int) and 0 <= n < 1 << 63 for n in values):
        raise ValueError("a tensor's shape is not made of counts")
    return tuple(values)


def _sparse(layout: str, parts: tuple[Any, ...]) -> torch.Tensor:
    count = 2 if layout == "torch.sparse_coo" else 3
    tensors, shape = parts[:count], _counts(parts[count])
    if any(tensor.is_meta for tensor in tensors):
        return torch.empty(shape, device="meta")
    if count == 3:
        rows, columns, values = tensors
        return torch.sparse_compressed_tensor(
            rows, columns, values, shape, layout=_COMPRESSED[layout], check_invariants=True
        )
    coalesced = parts[3] if len(parts) > 3 else None
    indices, values = tensors
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )
