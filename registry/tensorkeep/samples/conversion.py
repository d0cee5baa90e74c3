"""Turns what h5py returns into plain arrays, and names HDF5's types."""

from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray


def plain_array(value: Any) -> NDArray[Any]:
    """An array in native byte order, with text as `str` and references as their description."""
    if isinstance(value, h5py.Empty):
        return np.empty(0)
    if isinstance(value, bytes | str):
        return np.array(_element(value), dtype=object)
    array = np.asarray(value)
    if array.dtype.names:
        columns = {name: plain_array(array[name]) for name in array.dtype.names}
        result = np.empty(
            array.shape, [(name, c.dtype, c.shape[array.ndim :]) for name, c in columns.items()]
        )
        for name, column in columns.items():
            result[name] = column
        return result
    if array.dtype.kind in "SO":
        result = np.empty(array.shape, dtype=object)
        for place, element in np.ndenumerate(array):
            result[place] = _element(element)
        return result
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def batchable(array: NDArray[Any]) -> Any:
    """Convert a `plain_array` to what torch's default collate function takes.

    It takes arrays of numbers only, so text becomes `str` in lists, and a compound row a dict.
    """
    if array.dtype.names:
        # Copies, since torch cannot take a column's strides.
        return {name: batchable(array[name].copy()) for name in array.dtype.names}
    if array.dtype.kind in "Mm":
        return array.astype(str).tolist()
    return array.tolist() if array.dtype.kind in "OV" else array


def _element(element: Any) -> Any:
    if isinstance(element, str):
        element = element.encode("utf-8", "surrogateescape")
    if isinstance(element, bytes):
        return element.decode("utf-8", "backslashreplace")
    return plain_array(element) if isinstance(element, np.ndarray) else str(element)


def type_name(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return "{" + ", ".join(f"{name}: {type_name(dtype[name])}" for name in dtype.names) + "}"
    if dtype.subdtype:
        return f"{type_name(dtype.base)}[{'×'.join(map(str, dtype.shape))}]"
    if text := h5py.check_string_dtype(dtype):
        return f"string[{text.length}]" if text.length else "string"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"ragged {type_name(np.dtype(element))}"
    if h5py.check_ref_dtype(dtype):
        return "reference"
    if dtype.kind == "V":
        return f"opaque[{dtype.itemsize}]"
    name = f"enum {dtype.name}" if h5py.check_enum_dtype(dtype) else dtype.name
    return f"{name} big-endian" if dtype.byteorder == ">" else name
