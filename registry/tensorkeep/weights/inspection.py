"""Looking at stored tensors with NumPy alone, in bounded memory."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import InvalidInputError, MismatchError, NotFoundError
from tensorkeep.installed import needed_for
from tensorkeep.records import TensorInfo, TensorSummary
from tensorkeep.weights import entries
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

_BINS = 50
_STRIDE = 1 << 20


def _dtype(name: str) -> Any:
    with suppress(TypeError):
        return np.dtype(name)
    with needed_for(f"Reading values of dtype {name}"):
        import ml_dtypes
    try:
        return np.dtype(vars(ml_dtypes).get(name, name))
    except TypeError:
        raise InvalidInputError(f"Values of dtype {name} cannot be shown as numbers.") from None


def _part_dtype(name: str) -> Any:
    return _dtype(f"float{int(name[7:]) // 2}" if name.startswith("complex") else name)


def values_of(stored: StoredCheckpoint, index: int) -> Iterator[NDArray[np.float64]]:
    """A tensor's values, in chunks. A complex one gives its real and imaginary parts in turn."""
    dtype = _part_dtype(stored.manifest.tensors[index].dtype)
    for window in stored.whole(index):
        values = np.frombuffer(window, dtype)
        for start in range(0, len(values), _STRIDE):
            with np.errstate(invalid="ignore"):
                converted = values[start : start + _STRIDE].astype(np.float64)
            yield converted


def count_nonfinite(stored: StoredCheckpoint, indices: Iterable[int]) -> dict[int, int]:
    """By index, how many values are NaN or infinite. A dtype that NumPy lacks is left out."""
    tensors, counts, floats = stored.manifest.tensors, {}, []
    for index in dict.fromkeys(indices):
        with suppress(InvalidInputError):
            if tensors[index].size and re.search("float|complex", tensors[index].dtype):
                floats.append((index, _part_dtype(tensors[index].dtype)))
            counts[index] = 0
    # One stream for all, since a read for each small tensor is slow over a network. With the widest
    # first, no value straddles two windows.
    floats.sort(key=lambda pair: -pair[1].itemsize)
    windows = stored.stream((index, 0, tensors[index].size) for index, _ in floats)
    window = memoryview(b"")
    for index, dtype in floats:
        left = tensors[index].size
        while left:
            window = window or next(windows)
            part, window = window[:left], window[left:]
            with np.errstate(invalid="ignore"):
                counts[index] += int(np.count_nonzero(~np.isfinite(np.frombuffer(part, dtype))))
            left -= len(part)
    return counts


def weights_of(entry: entries.Entry) -> dict[str, tuple[str, int]]:
    """For each weight of a state dict, by its path: its normalized name and tensor index."""
    items = entry.items
    return {
        entries.path_text((*entry.where, saved, *inner)): (".".join((name, *inner)), node["index"])
        for saved, name in entry.names().keys.items()
        if entries.is_tensor(items[saved]) or entries.is_subclass(items[saved])
        for inner, node in entries.walk(items[saved])
        if entries.is_tensor(node) and entries.SUBCLASS not in inner
    }


def main_entry(stored: StoredCheckpoint) -> entries.Entry | None:
    """The model's state dict, if one stands out."""
    with suppress(MismatchError):
        return entries.find_weights(stored.manifest.tree, None, stored.checkpoint, quiet=True)
    return None


def all_entries(stored: StoredCheckpoint) -> list[entries.Entry]:
    """Every state dict outside the optimizers, with the model's first."""
    main, found = main_entry(stored), entries.state_dicts(stored.manifest.tree)
    return [main, *(each for each in found if each.where != main.where)] if main else found


def tensors_by_path(stored: StoredCheckpoint, *, optimizers: bool = True) -> dict[str, int]:
    """The index of each tensor by its path, without those that slimming has removed."""
    optimizers &= not stored.checkpoint.slimmed
    nodes = entries.walk(stored.manifest.tree, optimizers=optimizers)
    return {entries.path_text(at): node["index"] for at, node in nodes if entries.is_tensor(node)}


def list_tensors(stored: StoredCheckpoint) -> list[TensorInfo]:
    served = weights_of(main) if (main := main_entry(stored)) else {}
    normalized = {path: name for path, (name, _) in served.items()}
    keys = {
        path: entries.path_text(entry.where)
        for entry in all_entries(stored)
        if entry.where
        for path in weights_of(entry)
    }
    tensors = (
        (path, stored.manifest.tensors[index]) for path, index in tensors_by_path(stored).items()
    )
    return [
        TensorInfo(path, normalized.get(path), t.dtype, tuple(t.shape), t.size, keys.get(path))
        for path, t in tensors
    ]


def nonfinite(stored: StoredCheckpoint) -> dict[str, int]:
    """By path, how many values are NaN or infinite in each tensor that has any."""
    paths = tensors_by_path(stored)
    counts = count_nonfinite(stored, paths.values())
    return {path: counts[index] for path, index in paths.items() if counts.get(index)}


def summarize(stored: StoredCheckpoint, name: str) -> TensorSummary:
    """Statistics and a histogram of the tensor with that path or normalized name."""
    named = (t.name for t in list_tensors(stored) if name in (t.name, t.normalized))
    if (path := next(named, None)) is None:
        raise NotFoundError(
            f"{stored.checkpoint} has no tensor {name!r}; `tensorkeep show` lists all."
        )
    index = tensors_by_path(stored)[path]
    nan = infinite = count = 0
    total, low, high = 0.0, math.inf, -math.inf
    for values in values_of(stored, index):
        finite = values[np.isfinite(values)]
        nan += int(np.isnan(values).sum())
        infinite += int(np.isinf(values).sum())
        count, total = count + len(finite), total + float(finite.sum())
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    if not count:
        return TensorSummary(nan, infinite, math.nan, math.nan, math.nan, math.nan, [], [])
    shares = np.linspace(0, 1, _BINS + 1) if low < high else np.array([0.0, 1.0])
    edges = np.maximum.accumulate(np.minimum(low * (1 - shares) + high * shares, high))
    mean, squares, counts = total / count, 0.0, np.zeros(len(edges) - 1, np.int64)
    for values in values_of(stored, index):
        finite = values[np.isfinite(values)]
        squares += float(np.square(finite - mean).sum())
        counts += np.histogram(finite, edges)[0]
    std = math.sqrt(squares / count)
    return TensorSummary(nan, infinite, low, high, mean, std, edges.tolist(), counts.tolist())
