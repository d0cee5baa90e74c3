"""Looking into a live state: its containers, and the objects and memory that they hold."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any

import torch
from torch import nn

from tensorkeep.store.tree import MAX_DEPTH
from tensorkeep.weights.stateful import stateful


def has_attributes(value: Any) -> bool:
    """Whether its parts are attributes and not items."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (is_record or isinstance(value, Namespace)) and not isinstance(value, Mapping)


def parts_of(value: Any) -> list[tuple[Any, Any]]:
    """What `save` descends into."""
    if isinstance(value, Mapping):
        return [(key, value[key]) for key in value]
    if isinstance(value, Namespace):
        return list(vars(value).items())
    if has_attributes(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    is_sequence = isinstance(value, MutableSequence | tuple) and not isinstance(value, bytearray)
    return list(enumerate(value)) if is_sequence else []


def setter(value: Any, key: Any) -> Callable[[Any], object] | None:
    """None for the parts of what cannot change, such as a tuple."""
    if has_attributes(value):
        return partial(object.__setattr__, value, key)
    mutable = isinstance(value, MutableMapping | MutableSequence)
    return partial(value.__setitem__, key) if mutable else None


def live_objects(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, and the objects with a state of their own, at any depth."""
    if isinstance(value, torch.Tensor) or stateful(value):
        yield value
    elif depth <= MAX_DEPTH:
        for _, part in parts_of(value):
            yield from live_objects(part, depth + 1)


def holds_live(value: Any, *, tensors: bool) -> bool:
    """Whether it holds something to load into, so that it cannot simply be replaced."""
    return any(tensors or not isinstance(each, torch.Tensor) for each in live_objects(value))


def address(tensor: torch.Tensor) -> int:
    """Zero if it has no memory of its own to share."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if plain else 0


def module_memory(state: Any) -> set[int]:
    modules = [each for each in live_objects(state) if isinstance(each, nn.Module)]
    return {address(t) for m in modules for t in (*m.parameters(), *m.buffers())} - {0}


def placed_like(new: Any, old: Any) -> Any:
    """`new`, with each tensor on the device of the one in its place in `old`."""
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return new if new.device.type == old.device.type else new.to(old.device)
    before = dict(parts_of(old))
    for key, part in parts_of(new) if before else ():
        moved = placed_like(part, before.get(key))
        if moved is not part and (put := setter(new, key)):
            put(moved)
    return new
