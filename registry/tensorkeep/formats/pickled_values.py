"""The values of Python and NumPy that a pickle may make, each built by code of our own."""

import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from munch import Munch

DTYPES = {
    f"torch.{name}": value for name, value in vars(torch).items() if type(value) is torch.dtype
}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)}
_ARRAY_DTYPE = re.compile(r"[<>|=][biufcSU][1-9]\d*")


@dataclass(frozen=True)
class PlainCall:
    """A call in a pickle, with everything that it was given already plain."""

    name: str
    args: list[Any]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]


def make(call: PlainCall) -> Any:
    """The call's value, or NotImplemented if it is not one that we know."""
    maker = _MAKERS.get(call.name)
    return maker(call) if maker else NotImplemented


def mapping(empty: dict[Any, Any], pairs: Iterable[Any]) -> Any:
    """Fill `empty`; where keys were objects and are now dicts or tensors, give a list of pairs."""
    pairs = [(key, value) for key, value in pairs]
    if not all(_is_key(key) for key, _ in pairs):
        return pairs
    for key, value in pairs:
        empty[key] = value
    return empty


def _is_key(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_key, value))
    foreign = isinstance(value, torch.Tensor | torch.dtype | torch.device)
    return type(value).__hash__ is not None and not foreign


def _filled(empty: dict[Any, Any], call: PlainCall) -> Any:
    """Fill a mapping from the call's first argument, and from the items set afterwards."""
    first = call.args[0] if call.args else []
    given = first.items() if isinstance(first, dict) else _sequence(first)
    return mapping(empty, [*(_sequence(pair) for pair in given), *call.pairs])


def _sequence(value: Any) -> list[Any]:
    # Iterating a tensor could take time and memory out of all proportion to the file.
    if not isinstance(value, list | tuple):
        raise TypeError("a list was expected")
    return list(value)


def _members(call: PlainCall) -> list[Any]:
    return [*(_sequence(call.args[0]) if call.args else []), *call.items]


def _ordered(call: PlainCall) -> Any:
    value = _filled(OrderedDict(), call)
    if isinstance(value, OrderedDict) and isinstance(call.state, dict):
        metadata = call.state.get("_metadata")
        if isinstance(metadata, dict):
            vars(value)["_metadata"] = metadata
    return value


def _set(call: PlainCall) -> Any:
    members = _members(call)
    kind = frozenset if call.name.endswith("frozenset") else set
    return kind(members) if all(map(_is_key, members)) else members


def _bytes(call: PlainCall) -> Any:
    match call.args:
        case []:
            return b""
        case [bytes(data)]:
            return data
        case [str(text), "latin1" | "latin-1"]:
            return text.encode("latin-1")
    return NotImplemented


def _raw(data: Any) -> bytes:
    if isinstance(data, str):
        return data.encode("utf-8", "surrogateescape")
    if not isinstance(data, bytes):
        raise TypeError("bytes were expected")
    return data


def _datetime(call: PlainCall) -> Any:
    packed, zone = _raw(call.args[0]), call.args[1:]
    if len(packed) != 10:
        raise ValueError("a date is not ten bytes long")
    year, microsecond = int.from_bytes(packed[:2]), int.from_bytes(packed[7:])
    month, day, hour, minute, second = packed[2:7]
    moment = datetime(year, month & 0x7F, day, hour, minute, second, microsecond)
    match zone:
        case []:
            return moment
        case [{"__class__": "datetime.timezone", "__args__": [offset, *_]}]:
            return moment.replace(tzinfo=timezone(offset))
        case [{"__class__": "pytz._UTC"}]:
            return moment.replace(tzinfo=UTC)
    return NotImplemented


def _date(call: PlainCall) -> date:
    high, low, month, day = _raw(call.args[0])
    return date(high << 8 | low, month, day)


def _dtype(call: PlainCall) -> Any:
    """A dtype is kept as its text, such as "<f4"."""
    match call.args, call.state:
        case [str(code), *_], (_, str(order), *_):
            return order + code
    return NotImplemented


def _elements(data: Any, dtype: Any) -> Any:
    """A flat array in native byte order, or None unless the dtype is of numbers or text."""
    if not (isinstance(dtype, str) and _ARRAY_DTYPE.fullmatch(dtype)):
        return None
    array = np.frombuffer(_raw(data), dtype)
    array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind == "U" and array.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("an array's text is not Unicode")
    return array


def _array(call: PlainCall) -> Any:
    if call.name.endswith("_frombuffer"):
        data, dtype, shape, order = call.args[:4]
    elif len(call.state) == 5:
        _, shape, dtype, fortran, data = call.state
        order = "F" if fortran is True else "C"
    else:
        return NotImplemented
    if isinstance(data, list):  # An array of objects.
        return data
    array = _elements(data, dtype)
    return NotImplemented if array is None else array.reshape(_sequence(shape), order=order)


def _scalar(call: PlainCall) -> Any:
    dtype, data = call.args
    if dtype in ("<U0", ">U0"):
        return ""
    array = _elements(data, dtype)
    return NotImplemented if array is None else array.reshape(())[()]


def _device(call: PlainCall) -> Any:
    try:
        return torch.device(*call.args)
    except RuntimeError:  # A vendor's device type, which only its own plugin knows.
        return NotImplemented


_MAKERS: dict[str, Callable[[PlainCall], Any]] = {
    "builtins.dict": lambda call: _filled({}, call),
    "builtins.list": _members,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "builtins.complex": lambda call: complex(*call.args),
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": _ordered,
    "collections.Counter": lambda call: _filled(Counter(), call),
    "collections.defaultdict": lambda call: mapping(
        defaultdict(_FACTORIES.get(str(call.args[0])) if call.args else None), call.pairs
    ),
    "collections.deque": lambda call: deque(_members(call), *call.args[1:]),
    "argparse.Namespace": lambda call: Namespace(**(call.state or {})),
    "munch.Munch": lambda call: mapping(Munch(), call.pairs),
    "datetime.datetime": _datetime,
    "datetime.date": _date,
    "datetime.timedelta": lambda call: timedelta(*call.args),
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.numeric._frombuffer": _array,
    "numpy._core.multiarray.scalar": _scalar,
    "torch.Size": lambda call: torch.Size(_members(call)),
    "torch.device": _device,
    "torch.serialization._get_layout": lambda call: call.args[0],
}
for _module in ("pathlib", "pathlib._local"):
    for _pure in ("", "Pure"):
        _MAKERS[f"{_module}.{_pure}PosixPath"] = lambda call: Path(*call.args)
        _MAKERS[f"{_module}.{_pure}WindowsPath"] = lambda call: Path(
            PureWindowsPath(*call.args).as_posix()
        )
