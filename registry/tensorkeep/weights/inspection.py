"""Looking at stored tensors with NumPy alone, in bounded memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.configs import flatten_config, redacted
from tensorkeep.errors import InvalidInputError, MismatchError, NotFoundError
from tensorkeep.installed import needed_for
from tensorkeep.records import Diff, TensorChange, TensorInfo, TensorSummary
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


def _values(stored: StoredCheckpoint, index: int) -> Iterator[NDArray[np.float64]]:
    """A tensor's values, in chunks. A complex one gives its real and imaginary parts in turn."""
    name = stored.manifest.tensors[index].dtype
    dtype = _dtype(f"float{int(name[7:]) // 2}" if name.startswith("complex") else name)
    for window in stored.whole(index):
        values = np.frombuffer(window, dtype)
        for start in range(0, len(values), _STRIDE):
            with np.errstate(invalid="ignore"):
                converted = values[start : start + _STRIDE].astype(np.float64)
            yield converted


def _model_weights(
    stored: StoredCheckpoint, key: str | None, *, quiet: bool = False
) -> dict[str, tuple[str, int]]:
    """For each of the model's weights, by its path: its normalized name and tensor index."""
    entry = entries.find_weights(stored.manifest.tree, key, stored.checkpoint, quiet=quiet)
    items = entry.items
    return {
        entries.path_text((*entry.where, saved, *inner)): (".".join((name, *inner)), node["index"])
        for saved, name in entry.names().keys.items()
        if entries.is_tensor(items[saved]) or entries.is_subclass(items[saved])
        for inner, node in entries.walk(items[saved])
        if entries.is_tensor(node) and entries.SUBCLASS not in inner
    }


def _tensors_by_path(stored: StoredCheckpoint) -> dict[str, int]:
    """The index of each tensor by its path, without those that slimming has removed."""
    nodes = entries.walk(stored.manifest.tree, optimizers=not stored.checkpoint.slimmed)
    return {entries.path_text(at): node["index"] for at, node in nodes if entries.is_tensor(node)}


def list_tensors(stored: StoredCheckpoint) -> list[TensorInfo]:
    normalized = {}
    with suppress(MismatchError):  # Then no tensor has a normalized name.
        normalized = {
            path: name for path, (name, _) in _model_weights(stored, None, quiet=True).items()
        }
    tensors = (
        (path, stored.manifest.tensors[index]) for path, index in _tensors_by_path(stored).items()
    )
    return [
        TensorInfo(path, normalized.get(path), t.dtype, tuple(t.shape), t.size)
        for path, t in tensors
    ]


def summarize(stored: StoredCheckpoint, name: str) -> TensorSummary:
    """Statistics and a histogram of the tensor with that path or normalized name."""
    named = (t.name for t in list_tensors(stored) if name in (t.name, t.normalized))
    if (path := next(named, None)) is None:
        raise NotFoundError(
            f"{stored.checkpoint} has no tensor {name!r}; `tensorkeep show` lists all."
        )
    index = _tensors_by_path(stored)[path]
    nan = infinite = count = 0
    total, low, high = 0.0, math.inf, -math.inf
    for values in _values(stored, index):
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
    for values in _values(stored, index):
        finite = values[np.isfinite(values)]
        squares += float(np.square(finite - mean).sum())
        counts += np.histogram(finite, edges)[0]
    std = math.sqrt(squares / count)
    return TensorSummary(nan, infinite, low, high, mean, std, edges.tolist(), counts.tolist())


def diff(a: StoredCheckpoint, b: StoredCheckpoint, key: str | None) -> Diff:
    """Compare the weights by normalized name, or all tensors by path if no model stands out."""
    try:
        before, after = (dict(_model_weights(side, key).values()) for side in (a, b))
    except MismatchError:
        before, after = _tensors_by_path(a), _tensors_by_path(b)
    tensors = [_change(name, a, before.get(name), b, after.get(name)) for name in before | after]
    old, new = (flatten_config(redacted(side.manifest.label.config)) for side in (a, b))
    config = {
        name: (old.get(name), new.get(name))
        for name in old | new
        if (name in old) != (name in new) or repr(old[name]) != repr(new[name])
    }
    return Diff(a.checkpoint, b.checkpoint, tensors, config)


def _change(
    name: str, a: StoredCheckpoint, left: int | None, b: StoredCheckpoint, right: int | None
) -> TensorChange:
    old = None if left is None else a.manifest.tensors[left]
    new = None if right is None else b.manifest.tensors[right]
    before, after = old and tuple(old.shape), new and tuple(new.shape)
    if left is None or old is None:
        return TensorChange(name, "added", None, after)
    if right is None or new is None:
        return TensorChange(name, "removed", before, None)
    if before != after or old.dtype.startswith("complex") != new.dtype.startswith("complex"):
        return TensorChange(name, "reshaped", before, after)
    moved = norm = largest = 0.0
    if a.places(left) != b.places(right) or old.dtype != new.dtype:
        with np.errstate(all="ignore"):
            for x, y in zip(_values(a, left), _values(b, right), strict=True):
                step = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(y - x))
                moved, norm = moved + float(step @ step), norm + float(x @ x)
                largest = float(step.max(initial=largest))
    if largest == 0 and old.dtype == new.dtype:
        return TensorChange(name, "same", before, after, 0.0, 0.0, 0.0)
    relative = math.sqrt(moved / norm) if norm else None
    return TensorChange(name, "changed", before, after, math.sqrt(moved), relative, largest)
