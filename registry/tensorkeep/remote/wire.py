"""What the server and its client agree on: records as strict JSON, errors, and blocks.

A record is an object of its fields. Times are ISO 8601, and a number that is not finite is "NaN",
"Infinity" or "-Infinity". Inside a user's own data, such as a config, a value that JSON lacks is
wrapped as {"$typed": …}.
"""

import dataclasses
import json
import math
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from tensorkeep import errors
from tensorkeep.records import Checkpoint
from tensorkeep.store import tree
from tensorkeep.store.packs import BLOCK, checksum

BINARY = "application/octet-stream"
MAX_BODY = 16 << 20
MAX_BLOCKS = 256
MAX_BLOCK_BYTES = 4 * BLOCK
"""The most that one request for blocks may ask for, in number and in size."""

SEAL = 8
_TYPED = "$typed"

STATUS: dict[type[errors.TensorkeepError], int] = {
    errors.InvalidInputError: 400,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.MismatchError: 409,
    errors.CorruptError: 500,
    errors.UnavailableError: 503,
    errors.TensorkeepError: 500,
}


@dataclasses.dataclass(frozen=True)
class Failure:
    """`error` is the name of one of tensorkeep's errors."""

    error: str
    message: str


@dataclasses.dataclass(frozen=True)
class Claim:
    """`finished` says that the run has ended and all of its checkpoints have the evaluation."""

    checkpoint: Checkpoint | None
    finished: bool


def seal(block: memoryview) -> bytes:
    """What follows each block in a reply."""
    return checksum(block).to_bytes(SEAL, "little")


@cache
def _fields(record: Any) -> list[tuple[str, Any, bool]]:
    hints = get_type_hints(record)
    return [(field.name, hints[field.name], field.init) for field in dataclasses.fields(record)]


def _required(hint: Any) -> Any:
    if isinstance(hint, UnionType):
        return next(each for each in get_args(hint) if each is not NoneType)
    return hint


def _is_named(hint: Any) -> bool:
    """Whether it is a dict with text keys and values of a known type."""
    return get_origin(hint) is dict and get_args(hint)[1] is not Any


def encode(value: Any, hint: Any) -> Any:
    hint = _required(hint)
    if value is None:
        return None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return {name: encode(getattr(value, name), kind) for name, kind, _ in _fields(hint)}
    if hint is datetime:
        return value.isoformat()
    if hint is float:
        return value if math.isfinite(value) else json.dumps(value)
    if get_origin(hint) in (list, tuple):
        return [encode(item, get_args(hint)[0]) for item in value]
    if _is_named(hint):
        return {key: encode(item, get_args(hint)[1]) for key, item in value.items()}
    return _wrap(value)


def decode(data: Any, hint: Any) -> Any:
    """Fields that a newer server has added are ignored."""
    hint = _required(hint)
    if data is None:
        return None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        given = ((name, kind) for name, kind, init in _fields(hint) if init and name in data)
        return hint(**{name: decode(data[name], kind) for name, kind in given})
    if hint is datetime:
        return datetime.fromisoformat(data)
    if hint is float:
        return float(data)
    if get_origin(hint) in (list, tuple):
        return get_origin(hint)(decode(item, get_args(hint)[0]) for item in data)
    if _is_named(hint):
        return {key: decode(item, get_args(hint)[1]) for key, item in data.items()}
    return _unwrap(data)


def _wrap(value: Any) -> Any:
    if type(value) is list:
        return [_wrap(item) for item in value]
    if type(value) is dict and _TYPED not in value and all(type(key) is str for key in value):
        return {key: _wrap(item) for key, item in value.items()}
    node = tree.encode(value)
    return {_TYPED: node} if isinstance(node, dict | list) else node


def _unwrap(data: Any) -> Any:
    if isinstance(data, list):
        return [_unwrap(item) for item in data]
    if isinstance(data, dict):
        if _TYPED in data:
            return tree.decode(data[_TYPED])
        return {key: _unwrap(item) for key, item in data.items()}
    return data


def dumps(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()
