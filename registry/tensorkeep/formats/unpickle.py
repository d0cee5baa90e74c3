"""Turn a parsed pickle into plain values: those that a checkpoint's state may hold.

A call that `pickled_values` or `pickled_tensors` knows gives its value by code of our own. Any
other gives inert data: a dict or list of its contents.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from tensorkeep.formats import pickled_values
from tensorkeep.formats.budget import MAX_DEPTH, Budget, UnreadableError
from tensorkeep.formats.pickle_parser import Call, Name, Persistent, Pickle
from tensorkeep.formats.pickled_tensors import PickledTensors
from tensorkeep.formats.pickled_values import DTYPES, PlainCall

_VALUE_BYTES = 16


def to_plain(pickle: Pickle, inert: set[str], tensors: PickledTensors | None = None) -> Any:
    """The pickle's value. The names of unknown classes and functions are added to `inert`."""
    return _Unpickler(Budget(pickle.size, "values"), inert, tensors).build(pickle.root)


class _Unpickler:
    """Builds values within a budget and a depth, counting a shared value at each of its uses."""

    def __init__(self, budget: Budget, inert: set[str], tensors: PickledTensors | None) -> None:
        self._budget, self._inert, self._tensors = budget, inert, tensors
        # By node: its value, its size with shared parts written out, and its height.
        self._built: dict[int, tuple[Any, int, int]] = {}
        self._size = self._depth = self._deepest = 0

    def build(self, node: Any) -> Any:
        if not isinstance(node, Call | Persistent | list | tuple):
            value = DTYPES.get(node.dotted, node.dotted) if isinstance(node, Name) else node
            length = len(value) if isinstance(value, str | bytes) else 0
            self._count(value.bit_length() // 8 if isinstance(value, int) else length, 0)
            return value
        if id(node) in self._built:
            value, size, height = self._built[id(node)]
            self._count(size, height)
            return value

        self._count(0, 1)
        size, outer_deepest = self._size, self._deepest
        self._depth = self._deepest = self._depth + 1
        self._built[id(node)] = (None, 0, 0)  # What a reference back to a parent becomes.
        value = self._make(node)
        self._depth -= 1
        self._built[id(node)] = (value, self._size - size, self._deepest - self._depth)
        self._deepest = max(self._deepest, outer_deepest)
        return value

    def _count(self, size: int, height: int) -> None:
        self._budget.spend(size + _VALUE_BYTES)
        self._size += size + _VALUE_BYTES
        self._deepest = max(self._deepest, self._depth + height)
        if self._deepest > MAX_DEPTH:
            raise UnreadableError(f"nests its values more than {MAX_DEPTH} deep")

    def _all(self, nodes: Iterable[Any]) -> list[Any]:
        return [self.build(node) for node in nodes]

    def _make(self, node: Call | Persistent | list[Any] | tuple[Any, ...]) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(self._all(node))
        if isinstance(node, Persistent):
            if self._tensors is None:
                raise ValueError("a storage stands outside a torch.save file")
            if node.id[0] == "module":  # The legacy format adds a module's source code.
                return self.build(node.id[1])
            return self._tensors.storage(self.build(node.id))

        name, args = _class_of(node)
        attributes = _attributes(node.state)
        self._budget.spend(len(node.state.pairs) if isinstance(node.state, Call) else 0)
        if "_parameters" in attributes and "_modules" in attributes:
            self._inert.add(name)
            return self._state_dict(attributes)
        if name.startswith("omegaconf.") and (held := attributes.keys() & {"_content", "_val"}):
            return self.build(attributes[min(held)])

        pairs = [(self.build(key), self.build(value)) for key, value in node.pairs]
        call = PlainCall(
            name, self._all(args), self.build(node.state), self._all(node.items), pairs
        )
        value = pickled_values.make(call)
        if value is NotImplemented and self._tensors is not None:
            value = self._tensors.make(call)
        if value is NotImplemented:
            self._inert.add(name)
            return _inert(call)
        return value

    def _state_dict(self, module: dict[str, Any]) -> OrderedDict[str, Any]:
        """What `state_dict()` gives for a whole pickled module."""
        transient = self.build(module.get("_non_persistent_buffers_set")) or ()
        weights: OrderedDict[str, Any] = OrderedDict()
        for group in ("_parameters", "_buffers"):
            for name, tensor in (self.build(module.get(group)) or {}).items():
                if tensor is not None and name not in transient:
                    weights[name] = tensor
        for child, inner in self.build(module["_modules"]).items():
            for name, tensor in (inner or {}).items():
                self._count(len(child), 0)
                weights[f"{child}.{name}"] = tensor
        return weights


def _class_of(call: Call) -> tuple[str, tuple[Any, ...]]:
    target, args = call.target, call.args
    if target == Name("copyreg._reconstructor"):  # Protocols 0 and 1: (class, base, value).
        target, args = args[0], () if args[2] is None else args[2:3]
    if isinstance(target, Persistent):
        target = target.id[1]
    return target.dotted if isinstance(target, Name) else "an unnamed function", args


def _attributes(state: Any) -> dict[str, Any]:
    pairs = state.pairs if isinstance(state, Call) else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def _inert(call: PlainCall) -> Any:
    """The contents of an unknown call, as a mapping, a list, or a dict that names its class."""
    if call.pairs:
        return pickled_values.mapping({}, call.pairs)
    if call.items:
        return call.items
    record: dict[Any, Any] = {"__class__": call.name}
    if call.args:
        record["__args__"] = call.args
    if isinstance(call.state, dict):
        record.update(call.state)
    elif call.state is not None:
        record["__state__"] = call.state
    return record
