"""Making a value of a live class from plain parts."""

import copy
import dataclasses
import enum
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch.optim import Optimizer

from tensorkeep.store import tree
from tensorkeep.weights.live_state import parts_of
from tensorkeep.weights.load.in_place import same_values
from tensorkeep.weights.load.parameter_order import UnfitError
from tensorkeep.weights.stateful import stateful


def live_class(name: str, owner: Any, template: Any, suits: Callable[[type], bool]) -> type | None:
    """Find the class that a checkpoint names, or None if there is not exactly one.

    It is looked for in the template, in the classes and modules that define the owner, and last in
    the main script. Nothing is imported and no other module is searched, so a checkpoint cannot
    reach any other class.
    """
    found = {type(each) for each in held(template)}
    # If the owner wraps an optimizer, the classes in its state come from that optimizer's code.
    inner = [
        each for each in getattr(owner, "__dict__", {}).values() if isinstance(each, Optimizer)
    ]
    for kind in {kind for each in (owner, *inner) for kind in type(each).__mro__[:-1]}:
        scopes = vars(kind), getattr(sys.modules.get(kind.__module__), "__dict__", {})
        found |= {each for scope in scopes for each in scope.values() if isinstance(each, type)}
    named = [kind for kind in found if kind.__name__ == name and suits(kind)]
    if not named and owner is not None:
        # A container from a library, such as a replay buffer, is filled with the script's records.
        script = {each for each in vars(sys.modules["__main__"]).values() if isinstance(each, type)}
        named = [kind for kind in script if kind.__name__ == name and suits(kind)]
    return named[0] if len(named) == 1 else None


def held(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value and all keys and items within it, without entering stateful objects below it."""
    yield value
    if isinstance(value, set | frozenset):
        yield from value
    elif depth <= tree.MAX_DEPTH and (not depth or not stateful(value)):
        for key, part in parts_of(value):
            yield key
            yield from held(part, depth + 1)


def member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    """The member of an Enum that was stored as `value`."""
    if issubclass(kind, enum.Flag) and type(value) is int:
        return kind(value)
    for each in kind:
        if tree.decode(tree.encode(each)) == value:
            return each
    raise UnfitError(f"{value!r:.80} was saved, which is no {kind.__name__}")


def record(kind: Any, parts: Mapping[str, Any], old: Any) -> Any:
    """A dataclass, made without its `__init__`, which might change the values again."""
    result = copy.copy(old) if type(old) is kind else object.__new__(kind)
    names = [field.name for field in dataclasses.fields(kind)]
    for name in names:
        if name not in parts:
            raise UnfitError(f"the field {name!r} of {kind.__name__} was not saved")
        object.__setattr__(result, name, parts[name])
    # Attributes that are not fields were not saved, and may be derived from the old fields.
    for name in sorted(getattr(result, "__dict__", {}).keys() - {*names, "__orig_class__"}):
        if isinstance(getattr(kind, name, None), cached_property):
            del vars(result)[name]
        elif not same_values(old, result):
            raise UnfitError(
                f"its fields differ, and {kind.__name__}.{name} was not saved, since it is no field"
            )
    return result


def named_tuple(kind: Any, items: list[Any]) -> Any:
    if len(items) != len(kind._fields):
        raise UnfitError(f"{len(items)} values were saved for {kind.__name__}{kind._fields}")
    return tuple.__new__(kind, items)


def container_like(new: Any, old: Any) -> Any:
    """`new`, a mapping or a collection, in the class of `old` if that is a special one."""
    kind = type(old)
    if kind is defaultdict:
        return defaultdict(old.default_factory, new)
    if kind is type(new) or kind in (dict, list, tuple, set, frozenset):
        return new
    # A copy keeps the attributes that a constructor would not know, unless they mirror the items.
    mirrored = isinstance(old, dict) and getattr(old, "__dict__", {}).keys() & dict.keys(old)
    result = None
    if isinstance(old, dict | list | set | deque) and not mirrored:
        with suppress(AttributeError, KeyError, TypeError):
            result = refill(copy.copy(old), parts_of(new) if isinstance(old, dict) else new)
    if result is None:
        result = kind(new)
    if len(result) != len(new):
        raise UnfitError(f"its {kind.__name__} holds {len(result)} of the {len(new)} saved items")
    return result


def refill(container: Any, parts: Iterable[Any]) -> Any:
    """Replace the contents of a mapping, list, set or deque. For a mapping, `parts` are pairs."""
    container.clear()
    if isinstance(container, MutableMapping):
        for key, item in parts:
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(parts)
    return container


def scalar_like(new: Any, old: Any) -> Any:
    """`new` in the class of `old`, if that is a subclass of text, bytes or a number."""
    is_subclass = type(new) in (str, int, float, bytes) and isinstance(old, type(new))
    if not is_subclass or type(old) is type(new) or isinstance(old, bool | np.generic):
        return new
    return old if old == new else type(old)(new)
