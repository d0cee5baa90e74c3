"""Putting live objects back as they were, after a load that failed half-way."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorkeep.errors import TensorkeepError
from tensorkeep.store.tree import MAX_DEPTH
from tensorkeep.weights.live_state import SCALARS, address, has_attributes, is_writable, parts_of
from tensorkeep.weights.load.from_parts import refill
from tensorkeep.weights.stateful import stateful
from tensorkeep.weights.tensor_subclasses import is_composite, leaves

log = logging.getLogger("tensorkeep")

_REACH = 5
"""How far from an object its attributes are followed: enough for an optimizer's parameters."""


def is_refusal(error: BaseException) -> bool:
    """Whether an error from an object's own loading code says that the state does not suit it."""
    device_faults = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", MemoryError))
    return isinstance(error, Exception) and not isinstance(
        error, (TensorkeepError, MemoryError, *device_faults)
    )


class Snapshot:
    """References to what containers and attributes hold now, and copies of chosen tensors.

    It does not rely on an object's loading code, which is what has just failed.
    """

    def __init__(self) -> None:
        self.reached: set[int] = set()
        """The addresses of the tensors that the kept objects refer to."""
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: dict[int, tuple[torch.Tensor, type, torch.Tensor, torch.Tensor | None]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self._calls: list[Callable[[], object]] = []

    def keep_structure(self, value: Any, depth: int = _REACH) -> None:
        """Remember which objects the containers and attributes within `value` hold."""
        if isinstance(value, torch.Tensor):
            self.reached.update(map(address, leaves(value)))
        elif depth >= 0 and id(value) not in self._seen:
            self._seen.add(id(value))
            for part in self._keep_parts(value):
                if type(part) not in SCALARS:
                    self.keep_structure(part, depth - 1)

    def _keep_parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict):
            self._containers.append((value, pairs := [*dict.items(value)]))
            return [part for _, part in pairs]
        if isinstance(value, list | set | deque):
            self._containers.append((value, parts := [*value]))
            return parts
        if isinstance(value, nn.Module):
            for module in value.modules():
                for table in (vars(module), module._parameters, module._buffers):
                    self._containers.append((table, [*table.items()]))
            return [*value.parameters(), *value.buffers()]
        if hasattr(value, "__dict__") and (stateful(value) or has_attributes(value)):
            return self._keep_parts(vars(value))
        return value if isinstance(value, tuple) else ()

    def keep_values(self, value: Any) -> None:
        """Copy the tensors and arrays within `value` to the CPU."""
        if is_composite(value):
            self.keep_structure(vars(value), 0)
            self.keep_values([*leaves(value)])
        elif isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                fillable = not (nn.parameter.is_lazy(value) or value.is_meta) and is_writable(value)
                copied = value.data.to("cpu", copy=True) if fillable else None
                self._tensors[id(value)] = value, type(value), value.data, copied
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif not stateful(value):
            for _, part in parts_of(value):
                if type(part) not in SCALARS:
                    self.keep_values(part)

    def keep_state(self, state: Any, put: Callable[[Any], object]) -> None:
        """Remember an object's state, to load it again: attributes may not show it all."""
        self.keep_structure(state, MAX_DEPTH)
        self.keep_values(state)
        self.keep_call(put, state)

    def keep_call(self, put: Callable[[Any], object], value: Any) -> None:
        """Have `put_back` call `put(value)`."""
        self._calls.append(lambda: put(value))

    def before(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The values that the tensor had, if they were copied."""
        return self._tensors[id(tensor)][3] if id(tensor) in self._tensors else None

    def put_back(self) -> None:
        self._put_back_structure()
        self._put_back_values()
        for call in self._calls:
            try:
                call()
            except Exception as error:
                log.debug("An object refused its own earlier state: %r", error)
        if self._calls:
            # Loading may have moved attributes to other objects of equal value.
            self._put_back_structure()

    def _put_back_values(self) -> None:
        for tensor, kind, data, copied in self._tensors.values():
            # A lazy parameter changes its class, and a hook may give a tensor other memory.
            if type(tensor) is not kind or address(tensor.data) != address(data):
                tensor.data = data
                tensor.__class__ = kind
            if copied is not None:
                with torch.inference_mode(data.is_inference()):
                    tensor.data.copy_(copied)
        for array, copied in self._arrays:
            array[...] = copied

    def _put_back_structure(self) -> None:
        for container, parts in self._containers:
            if isinstance(container, dict):
                now, before = [*chain(*dict.items(container))], [*chain(*parts)]
            else:
                now, before = [*container], parts
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                refill(container, parts)


@contextmanager
def undone_on_error() -> Iterator[list[Snapshot]]:
    """If the block raises, the snapshots that it has listed are put back, the last one first."""
    snapshots: list[Snapshot] = []
    try:
        yield snapshots
    except BaseException:
        for snapshot in reversed(snapshots):
            snapshot.put_back()
        raise
