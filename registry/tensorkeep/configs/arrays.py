"""The numbers in what `yaml.dump` writes for NumPy and torch values. Nothing is unpickled."""

import io
import math
import pickletools
import re
from typing import Any

import numpy as np

from tensorkeep.configs import limits

_DTYPE = re.compile(r"[<>|=]?\w+(\[\w+\])?")
_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Float": "<f4",
    "Double": "<f8",
}
_PICKLES_BEFORE_DATA = 5
_LONGEST_HEADER = 4096


def dtype_name(code: str, state: tuple[Any, ...]) -> str:
    if code in ("M8", "m8"):
        unit, count, *_ = state[8][1]
        code += f"[{count}{unit.decode()}]"
    return str(_dtype(state[1] + code))


def scalar(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, _dtype(dtype)).item() if data else _dtype(dtype).type().item()


def array(shape: tuple[int, ...], dtype: str, fortran: bool, data: bytes | list[Any]) -> Any:
    _check_size(shape)
    if isinstance(data, list):  # An array of objects is written item by item, in C order.
        return np.fromiter(data, object).reshape(shape).tolist()
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order="F" if fortran else "C").tolist()


def _storage(data: bytes) -> np.ndarray[Any, Any]:
    """The values in torch's legacy format: some pickles, an 8-byte count, and the data."""
    header = io.BytesIO(data[:_LONGEST_HEADER])
    (kind,) = [
        str(argument).removeprefix("torch ").removesuffix("Storage")
        for _ in range(_PICKLES_BEFORE_DATA)
        for opcode, argument, _ in pickletools.genops(header)
        if opcode.name == "GLOBAL"
    ]
    values = np.frombuffer(data, _STORAGES[kind], offset=header.tell() + 8)
    return (values.astype("u4") << 16).view("f4") if kind == "BFloat16" else values


def tensor(stored: bytes, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    _check_size(shape)
    values = _storage(stored)
    places = np.full(shape, offset) + sum(
        index * stride
        for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True)
    )
    return values[places].tolist()


def _dtype(name: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(name) or np.dtype(name).kind == "V":
        raise ValueError(f"{name} is not a plain dtype")
    return np.dtype(name)


def _check_size(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0 or len(shape) > limits.MAX_DEPTH:
        raise ValueError(f"{shape} is not a shape")
    # An empty axis still leaves a list for each place on the axes before it.
    if math.prod(max(size, 1) for size in shape) > limits.MAX_VALUES:
        raise limits.TooManyValuesError
