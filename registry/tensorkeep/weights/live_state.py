"""Walking a live state: the objects, in the user's process, that are saved or loaded into."""

import dataclasses
import enum
import inspect
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any

import torch
from torch import nn

from tensorkeep.store.tree import MAX_DEPTH, Where
from tensorkeep.weights import omega_conf
from tensorkeep.weights.stateful import stateful

SCALARS = frozenset({int, float, str, bool, type(None)})
CODE = "__callable__"
"""The key that holds a callable's name, in the dict that is saved in place of the callable."""


def has_attributes(value: Any) -> bool:
    """Whether the value is a dataclass or a Namespace, whose parts are attributes."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type | enum.Enum)
    return (is_record or isinstance(value, Namespace)) and not isinstance(value, Mapping)


def is_typed(kind: type) -> bool:
    """Whether the class is an Enum, dataclass or namedtuple, which is stored as plain values."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_record = dataclasses.is_dataclass(kind) and not issubclass(kind, Mapping)
    return is_named_tuple or is_record or issubclass(kind, enum.Enum)


def is_typed_key(key: Any) -> bool:
    """Whether a key, or a member of a set, may lose its class by being stored."""
    return type(key) not in SCALARS and (
        isinstance(key, tuple | frozenset | str | int | float) or is_typed(type(key))
    )


def code_parts(code: Any) -> dict[str, Any]:
    """What is saved of a callable: its name, and its arguments or attributes. Never its code."""
    if isinstance(code, partial):
        return {CODE: "partial", "func": code.func, "args": code.args, "keywords": code.keywords}
    named = code if inspect.isroutine(code) or isinstance(code, type) else type(code)
    return {CODE: named.__name__} | code_attributes(code)


def code_attributes(code: Any) -> dict[str, Any]:
    """The attributes of a callable object or a method's object, unless it is stateful."""
    instance = code.__self__ if inspect.ismethod(code) else code
    if inspect.isroutine(instance) or isinstance(instance, type) or stateful(instance):
        return {}
    return getattr(instance, "__dict__", {})


def is_optimizer_state(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and not omega_conf.is_config(value)
        and "state" in value
        and "param_groups" in value
        and isinstance(value["state"], Mapping)
    )


def optimizer_behind(owner: Any, state: Mapping[str, Any], path: Where) -> Any:
    """The innermost optimizer that `state` belongs to, or None if that is not clear.

    `state` stands at `path` in the state of `owner`, which is an optimizer, a wrapper of one, or an
    object that has one as an attribute. The sizes of the parameter groups must agree.
    """
    sizes = [len(group.get("params", ())) for group in state["param_groups"]]
    held = {
        name: each
        for name, each in getattr(owner, "__dict__", {}).items()
        if isinstance(each, torch.optim.Optimizer)
        and [len(group["params"]) for group in each.param_groups] == sizes
    }
    inner = held.get(path[-1]) if path else None
    if inner is None and len(held) == 1:
        (inner,) = held.values()
    if inner is not None and inner is not owner:
        return optimizer_behind(inner, state, ())
    is_own = not path and [len(g["params"]) for g in getattr(owner, "param_groups", ())] == sizes
    return owner if is_own else None


def parts_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys and values inside a container, as a save sees them. Empty for anything else."""
    if omega_conf.is_config(value):
        value = omega_conf.contents(value)
    if isinstance(value, Mapping):
        return [(key, value[key]) for key in value]
    if isinstance(value, Namespace):
        return list(vars(value).items())
    if has_attributes(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    is_sequence = isinstance(value, MutableSequence | tuple) and not isinstance(value, bytearray)
    return list(enumerate(value)) if is_sequence else []


def setter(value: Any, key: Any) -> Callable[[Any], object] | None:
    """A function that replaces one part of a container, or None if it is immutable."""
    if has_attributes(value):
        return partial(object.__setattr__, value, key)
    if omega_conf.is_config(value):
        return partial(omega_conf.set_item, value, key)
    mutable = isinstance(value, MutableMapping | MutableSequence)
    return partial(value.__setitem__, key) if mutable else None


def live_objects(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, and the objects with a state of their own, at any depth."""
    if isinstance(value, torch.Tensor) or stateful(value):
        yield value
    elif depth <= MAX_DEPTH:
        for _, part in parts_of(value):
            if type(part) not in SCALARS:
                yield from live_objects(part, depth + 1)


def holds_live(value: Any, *, tensors: bool) -> bool:
    """Whether the value holds a stateful object or, with `tensors`, a tensor to load into."""
    return any(tensors or not isinstance(each, torch.Tensor) for each in live_objects(value))


def address(tensor: torch.Tensor) -> int:
    """The address of a plain, dense tensor's memory. Zero for any other tensor."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if plain else 0


def module_memory(state: Any) -> set[int]:
    """The addresses of the parameters and buffers of all modules in a state."""
    modules = [each for each in live_objects(state) if isinstance(each, nn.Module)]
    return {address(t) for m in modules for t in (*m.parameters(), *m.buffers())} - {0}


def is_writable(tensor: torch.Tensor) -> bool:
    """False for an expanded tensor, in which several elements share one place in memory."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return True
    return all(step or size < 2 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
