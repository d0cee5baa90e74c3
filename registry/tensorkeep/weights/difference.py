"""Comparing two stored checkpoints with NumPy alone, in bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkeep.configs import flatten_config, redacted
from tensorkeep.errors import MismatchError
from tensorkeep.records import Diff, TensorChange
from tensorkeep.store.tree import Where
from tensorkeep.weights import entries
from tensorkeep.weights.inspection import (
    all_entries,
    count_nonfinite,
    main_entry,
    tensors_by_path,
    values_of,
    weights_of,
)
from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

_UNCHANGED_BYTES = 256 << 20
"""How much is read only to look for NaN. Beyond it, a frozen backbone would cost minutes."""

_Indices = dict[str, int]
"""The index of each tensor, by the name that it is compared under."""


def diff(a: StoredCheckpoint, b: StoredCheckpoint, keys: Sequence[str | None] | None) -> Diff:
    """`keys` choose the weights of `a` and of `b`. With None, the whole states are compared."""
    before, after = _whole(a, b) if keys is None else _weights(a, b, keys)
    tensors = [_change(name, a, before.get(name), b, after.get(name)) for name in before | after]
    counts = count_nonfinite(b, _still_to_read(tensors, b, after))
    tensors = [
        replace(each, nonfinite=counts.get(after.get(each.name, -1), each.nonfinite))
        for each in tensors
    ]
    old, new = (flatten_config(redacted(side.manifest.label.config)) for side in (a, b))
    config = {
        name: (old.get(name), new.get(name))
        for name in old | new
        if (name in old) != (name in new) or not _equal(old[name], new[name])
    }
    return Diff(a.checkpoint, b.checkpoint, tensors, config, len(tensors_by_path(b)) - len(after))


def _equal(a: object, b: object) -> bool:
    """1 equals 1.0 and NaN itself, but True is not 1."""
    return repr(a) == repr(b) or (a == b and isinstance(a, bool) == isinstance(b, bool))


def _weights(
    a: StoredCheckpoint, b: StoredCheckpoint, keys: Sequence[str | None]
) -> list[_Indices]:
    """The weights by normalized name, or all tensors by path if no model stands out."""
    try:
        found = [
            entries.find_weights(side.manifest.tree, key, side.checkpoint)
            for side, key in zip((a, b), keys, strict=True)
        ]
    except MismatchError:
        return [tensors_by_path(a), tensors_by_path(b)]
    return [dict(weights_of(entry).values()) for entry in found]


def _whole(a: StoredCheckpoint, b: StoredCheckpoint) -> list[_Indices]:
    """All but optimizers and loose integers. The two models pair up, whatever their keys."""
    old, new = main_entry(a), main_entry(b)
    taken = {entry.where for entry in all_entries(a)}
    moved = {old.where: new.where} if old and new and new.where not in taken else {}
    sides = [_placed(a, moved), _placed(b, {})]
    # With one state dict and nothing else, its key would only lengthen each name.
    alone = len({where for side in sides for where, _ in side}) == 1
    return [
        {
            entries.path_text((name,) if alone else (*where, name)): index
            for (where, name), index in side.items()
        }
        for side in sides
    ]


def _placed(stored: StoredCheckpoint, moved: dict[Where, Where]) -> dict[tuple[Where, str], int]:
    """Each index, by its state dict and normalized name; or, outside of any, by its path."""
    names = {
        path: (moved.get(entry.where, entry.where), name)
        for entry in all_entries(stored)
        for path, (name, _) in weights_of(entry).items()
    }
    paths = tensors_by_path(stored, optimizers=False)
    return {
        names.get(path, ((), path)): index
        for path, index in paths.items()
        # A generator's state changes wholly at each step, and would outrank every layer.
        if path in names or "int" not in stored.manifest.tensors[index].dtype
    }


def _still_to_read(tensors: list[TensorChange], b: StoredCheckpoint, after: _Indices) -> list[int]:
    found, room = [], _UNCHANGED_BYTES
    for each in tensors:
        if each.nonfinite is None and (index := after.get(each.name)) is not None:
            cost = b.manifest.tensors[index].size if each.change == "same" else 0
            if cost <= room:
                found.append(index)
                room -= cost
    return found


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
    if a.places(left) == b.places(right) and old.dtype == new.dtype:
        return TensorChange(name, "same", before, after, 0.0, 0.0, 0.0)
    moved = norm = largest = 0.0
    nonfinite = 0
    with np.errstate(all="ignore"):
        for x, y in zip(values_of(a, left), values_of(b, right), strict=True):
            step = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(y - x))
            moved, norm = moved + float(step @ step), norm + float(x @ x)
            largest = float(step.max(initial=largest))
            nonfinite += int(np.count_nonzero(~np.isfinite(y)))
    if largest == 0 and old.dtype == new.dtype:
        return TensorChange(name, "same", before, after, 0.0, 0.0, 0.0, nonfinite)
    figures = math.sqrt(moved), math.sqrt(moved / norm) if norm else None, largest
    return TensorChange(name, "changed", before, after, *figures, nonfinite)
