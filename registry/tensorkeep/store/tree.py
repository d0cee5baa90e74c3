"""Python values as JSON that remembers their types. Decoding calls nothing that the data names.

None, booleans, text, lists and ordinary numbers are themselves. Anything else is an object whose
`t` names its type. Tensors and arrays are left to the `foreign` hook.
"""

import base64
import dataclasses
import enum
import json
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence
from datetime import date, datetime, time, timedelta
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from munch import Munch

from tensorkeep.errors import CorruptError, InvalidInputError

Node = Any
Where = tuple[Any, ...]
MAX_DEPTH = 100

_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}
_MAPPINGS: dict[str, Callable[..., Any]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "Munch": Munch,
    "defaultdict": defaultdict,
    "dict": dict,
}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MOMENTS: dict[str, Any] = {"datetime": datetime, "date": date, "time": time}
_PATHS = {"Path": Path, "PureWindowsPath": PureWindowsPath, "PurePosixPath": PurePosixPath}


def describe(where: Where) -> str:
    return "state" + "".join(f"[{key!r}]" for key in where)


def is_mapping(node: Node) -> bool:
    return isinstance(node, dict) and node["t"] in _MAPPINGS


def children(node: Node) -> list[tuple[Any, Node]]:
    """The keys or positions directly under a node, with their nodes."""
    if isinstance(node, list):
        return list(enumerate(node))
    if not isinstance(node, dict) or "items" not in node:
        return []
    if "keys" not in node:
        return list(enumerate(node["items"]))
    keys = [key if type(key) is str else Decoder().decode(key) for key in node["keys"]]
    return list(zip(keys, node["items"], strict=True))


class Encoder:
    """Turns values into nodes. `where` is the path of keys to a value, for error messages."""

    def foreign(self, value: Any, where: Where) -> Node | None:
        """The node for a value that a subclass knows. It is asked before the built-in types."""
        return None

    def encode(self, value: Any, where: Where = ()) -> Node:
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            return value if abs(value) < 2**53 else {"t": "int", "v": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"t": "float", "v": repr(value)}
        if len(where) > MAX_DEPTH:
            raise InvalidInputError(
                f"{describe(where[:6])}… is nested over {MAX_DEPTH} levels deep, or contains "
                "itself. Save a flatter value."
            )
        node = self.foreign(value, where)
        if node is None:
            node = self._container(value, where)
        return self._scalar(value, where) if node is None else node

    def _pairs(self, tag: str, pairs: Any, where: Where) -> dict[str, Node]:
        keys, items = [], []
        for key, item in pairs:
            keys.append(key if type(key) is str else self.key(key, (*where, key)))
            items.append(self.encode(item, (*where, key)))
        return {"t": tag, "keys": keys, "items": items}

    def key(self, key: Any, where: Where) -> Node:
        """Encode a key. Keys hold no tensors, so that a tree can be walked without reading any."""
        node = Encoder().encode(key, where)
        if isinstance(node, dict | list):
            try:
                hash(Decoder().value(node))
            except TypeError:
                raise InvalidInputError(
                    f"{describe(where[:-1])} has a {type(key).__name__} as a key or a member, "
                    "which would come back as a dict and could not be one. Use a tuple or text."
                ) from None
        return node

    def _container(self, value: Any, where: Where) -> Node | None:
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if isinstance(value, Namespace):
            return self._pairs("Namespace", vars(value).items(), where)
        if dataclasses.is_dataclass(value) and not isinstance(value, type | enum.Enum):
            fields = dataclasses.fields(value)
            return self._pairs("dict", ((f.name, getattr(value, f.name)) for f in fields), where)
        if isinstance(value, bytearray) or not isinstance(
            value, MutableSequence | tuple | set | frozenset
        ):
            return None
        items = [self.encode(item, (*where, index)) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"t": "deque", "items": items, "maxlen": value.maxlen}
        if isinstance(value, MutableSequence):
            return items
        tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return {"t": tag, "items": items}

    def _mapping(self, value: Mapping[Any, Any], where: Where) -> Node:
        kinds = (OrderedDict, Counter, Munch, defaultdict)
        tag = next((kind.__name__ for kind in kinds if isinstance(value, kind)), "dict")
        # In a Munch with a key named `items`, that key may hide the method.
        pairs = dict.items(value) if tag == "Munch" and isinstance(value, dict) else value.items()
        node = self._pairs(tag, pairs, where)
        if isinstance(value, defaultdict):
            known = (name for name, kind in _FACTORIES.items() if kind is value.default_factory)
            node["factory"] = next(known, None)
        if tag == "OrderedDict" and hasattr(value, "_metadata"):
            node["metadata"] = Encoder().encode(value._metadata, (*where, "_metadata"))
        return node

    def _scalar(self, value: Any, where: Where) -> Node:
        if isinstance(value, enum.Enum):
            return self.encode(value.value, where)
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufcmM":
            return {"t": "numpy", "v": [value.dtype.str, value.tobytes().hex()]}
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.encode(int(value) if isinstance(value, int) else float(value))
        if isinstance(value, complex):
            return {"t": "complex", "v": [repr(value.real), repr(value.imag)]}
        if isinstance(value, bytes | bytearray):
            tag = "bytes" if isinstance(value, bytes) else "bytearray"
            return {"t": tag, "v": base64.b64encode(value).decode()}
        if isinstance(value, timedelta):
            return {"t": "timedelta", "v": [value.days, value.seconds, value.microseconds]}
        if isinstance(value, range):
            return {"t": "range", "v": [value.start, value.stop, value.step]}
        if isinstance(value, PurePath):
            tag = next(tag for tag, kind in _PATHS.items() if isinstance(value, kind))
            return {"t": tag, "v": str(value)}
        for tag, kind in _MOMENTS.items():
            if isinstance(value, kind):
                return {"t": tag, "v": value.isoformat()}
        name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise InvalidInputError(
            f"{describe(where)} is a {name}, which cannot be saved without pickle. "
            "Convert it to plain values, give it a state_dict() method, or leave it out."
        )


class Decoder:
    """Turns nodes back into values. A subclass reads tensors and arrays in `foreign`."""

    def foreign(self, node: dict[str, Node]) -> Any:
        raise ValueError(f"unknown type {node['t']!r}")

    def omits(self, node: Node) -> bool:
        """Whether a mapping's entry or a list's item is left out."""
        return False

    def decode(self, node: Node) -> Any:
        """The node's value. Unlike `value`, it reports a malformed node as a CorruptError."""
        try:
            return self.value(node)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise CorruptError(f"a stored value is malformed ({error!r})") from error

    def value(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node if not self.omits(item)]
        if not isinstance(node, dict):
            return node
        tag = node["t"]
        if "keys" in node:
            return self._mapping(node)
        if "items" in node:
            items = self.value(node["items"])
            return deque(items, node["maxlen"]) if tag == "deque" else _COLLECTIONS[tag](items)
        return _SCALARS[tag](node["v"]) if tag in _SCALARS else self.foreign(node)

    def _mapping(self, node: dict[str, Node]) -> Any:
        pairs = {
            self.value(key): self.value(item)
            for key, item in zip(node["keys"], node["items"], strict=True)
            if not self.omits(item)
        }
        if node["t"] == "Namespace":
            return Namespace(**pairs)
        if node["t"] == "defaultdict":
            return defaultdict(_FACTORIES.get(node["factory"]), pairs)
        result = _MAPPINGS[node["t"]](pairs)
        if "metadata" in node:
            result._metadata = self.value(node["metadata"])
        return result


def _numpy_scalar(parts: list[str]) -> Any:
    import numpy

    return numpy.frombuffer(bytes.fromhex(parts[1]), parts[0])[0]


_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "numpy": _numpy_scalar,
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "timedelta": lambda parts: timedelta(*parts),
    "range": lambda parts: range(*parts),
    **_PATHS,
    **{tag: kind.fromisoformat for tag, kind in _MOMENTS.items()},
}


def encode(value: Any) -> Node:
    return Encoder().encode(value)


def decode(node: Node) -> Any:
    return Decoder().decode(node)


def _built(node: dict[str, Any]) -> Any:
    if node["t"] == "tuple":
        return tuple(node["items"])
    if node["t"] != "dict" or "metadata" in node:
        raise LookupError
    return dict(zip(node["keys"], node["items"], strict=True))


_PLAIN = json.JSONDecoder(object_hook=_built)


def loads(text: str) -> Any:
    """`decode` from JSON. Most values hold only dicts and tuples, which the parser can build."""
    try:
        return _PLAIN.decode(text)
    except (LookupError, TypeError, ValueError):
        return decode(json.loads(text))
