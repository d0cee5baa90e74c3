"""Copying the fields that training code gives to `log_samples` into arrays of its own."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import InvalidInputError

MAX_FIELDS = 1000
_MAX_AXES = 32


def as_arrays(fields: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Arrays of one length, of numbers or of `str` objects. It waits for those on a GPU."""
    if not isinstance(fields, Mapping) or not 0 < len(fields) <= MAX_FIELDS:
        got = len(fields) if isinstance(fields, Mapping) else f"a {type(fields).__name__}"
        raise InvalidInputError(
            f"The fields are a dict of 1 to {MAX_FIELDS:,} arrays, such as "
            f"{{'image': images, 'label': labels}}; got {got}."
        )
    arrays = {_name(name, fields): _field(name, value) for name, value in fields.items()}
    (first, expected), *others = arrays.items()
    for name, array in others:
        if len(array) != len(expected):
            raise InvalidInputError(
                f"The field {first!r} has {len(expected):,} samples, but {name!r} has "
                f"{len(array):,}. Give every field the same first dimension: the sample."
            )
    return arrays


def _name(name: object, fields: Mapping[str, Any]) -> str:
    if not isinstance(name, str) or not name.isprintable() or {"", "."} & {*name.split("/")}:
        raise InvalidInputError(
            f"{name!r:.80} cannot name a field. Use text such as 'image' or 'truth/mask'."
        )
    group = name
    while group := group.rpartition("/")[0]:
        if group in fields:
            raise InvalidInputError(
                f"{group!r} cannot be both a field and the group of {name!r}. Rename one."
            )
    return name


def _field(name: str, value: Any) -> NDArray[Any]:
    try:
        if (array := _array(value)).ndim > _MAX_AXES:
            raise ValueError(f"HDF5 allows {_MAX_AXES} axes")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(
            f"The field {name!r} cannot be stored: {str(error).rstrip('.')}. Give a tensor, an "
            "array, or a list of numbers, of strings, or of arrays of one shape."
        ) from None
    if not array.ndim:
        raise InvalidInputError(
            f"The field {name!r} is a single value. Give a list with one for each sample."
        )
    return array


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, str | os.PathLike):
        text = str.__str__(os.fsdecode(value))
        if b"\0" in text.encode():
            raise ValueError("HDF5's text cannot hold a NUL character")
        return np.array(text, object)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return _stacked([_array(item) for item in value])
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu()
        if value.is_floating_point() and value.dtype not in (torch.float16, torch.float64):
            value = value.float()  # NumPy has neither bfloat16 nor float8.
        return np.array(value.numpy(force=True))
    array = np.array(value)
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind in "OUT" and (array.ndim or isinstance(value, np.ndarray)):
        return _array(array.tolist())
    kind = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
    raise TypeError(f"it holds a value of type {kind}")


def _stacked(items: list[NDArray[Any]]) -> NDArray[Any]:
    for item in items:
        if item.shape != items[0].shape:
            raise ValueError(f"its items differ in shape, as {items[0].shape} and {item.shape} do")
        if item.dtype.hasobject != items[0].dtype.hasobject:
            raise ValueError("it mixes text and numbers")
    return np.stack(items) if items else np.empty(0)
