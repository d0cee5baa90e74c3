"""The random generators that decide a loader's batches: the global ones, and those it holds."""

import random
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tensorkeep.weights.stateful import RandomState, Stateful, stateful

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_LONGEST = 1000
"""A longer list is taken to hold samples, not transforms or data sets."""


def snapshot(loader: object) -> dict[str, Any]:
    return {"global": RandomState().state_dict(), "held": held_states(loader)}


def rewind(loader: object, saved: dict[str, Any]) -> None:
    """Go back to a result of `snapshot`."""
    RandomState().load_state_dict(saved["global"])
    load_held(loader, saved["held"])


def held_states(loader: object) -> list[tuple[str, Any]]:
    return [(path, _without_arrays(generator.get())) for path, generator in _held(loader)]


def load_held(loader: object, states: list[tuple[str, Any]]) -> None:
    """A generator that is new since then, as in an added transform, stays as it is."""
    saved = dict(states)
    for path, generator in _held(loader):
        if generator.put and path in saved:
            generator.put(saved[path])


def _without_arrays(state: Any) -> Any:
    """So that an exported file opens with torch.load's `weights_only`."""
    if not isinstance(state, tuple):
        return state
    return tuple(
        torch.from_numpy(part.astype(np.int64)) if isinstance(part, np.ndarray) else part
        for part in state
    )


def _held(loader: object) -> Iterator[tuple[str, Stateful]]:
    """Look through attributes and lists. Each of MONAI's random transforms has a generator."""
    waiting, seen = deque([("", loader)]), set()
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if type(value) in _KINDS and (generator := stateful(value)):
            yield f"{path}:{type(value).__module__}", generator
        elif not isinstance(value, list | tuple):
            parts = getattr(value, "__dict__", {})
            waiting.extend((f"{path}.{name}", part) for name, part in [*parts.items()])
        elif len(value) <= _LONGEST:
            waiting.extend((f"{path}.{place}", part) for place, part in enumerate(value))
