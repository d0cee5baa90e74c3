"""What the server and its client agree on: records as strict JSON, errors, and blocks.

A record is an object of its fields. Times are ISO 8601, and a number that is not finite is "NaN",
"Infinity" or "-Infinity". Inside a user's own data, such as a config, a value that JSON lacks is
wrapped as {"$typed": …}.
"""

import base64
import dataclasses
import json
import math
from datetime import datetime
from typing import Any, Literal, get_args, get_origin

import cattrs
from cattrs.gen import make_dict_unstructure_fn

from tensorkeep import errors
from tensorkeep.backend.interface import RunHandle
from tensorkeep.records import Checkpoint
from tensorkeep.store import tree
from tensorkeep.store.packs import BLOCK

BINARY = "application/octet-stream"
MAX_BODY = 16 << 20
MAX_COMMIT = 128 << 20
"""For the request that has a manifest, which holds all of a state but its tensors."""
MAX_UPLOAD = 256 << 30
MAX_CHUNKS = 1000
EXPIRED = 410
"""The status for a job that has ended, after which a save starts again."""
MAX_BLOCKS = 256
MAX_BLOCK_BYTES = 4 * BLOCK
"""The most that one request for blocks may ask for, in number and in size."""

_TYPED = "$typed"

STATUS: dict[type[errors.TensorkeepError], int] = {
    errors.InvalidInputError: 400,
    errors.NotFoundError: 404,
    errors.PlanChangedError: 409,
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


@dataclasses.dataclass(frozen=True)
class Version:
    """The checkpoint of a model version, and the key that it was promoted with."""

    ref: str
    key: str | None


@dataclasses.dataclass(frozen=True)
class Started:
    run: RunHandle
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class About:
    """`folder` is that of the store, on the server's host; None if the store is in S3."""

    id: str
    folder: str | None
    mlflow: str | None


Imported = dict[str, list[tuple[Checkpoint, dict[str, Any]]]]
Location = tuple[str, int, str, int, int, str, str | None]
"""The fields of a `Blob`, with its table in hex."""


def limit(route: str) -> int:
    """The most bytes that the body of a request may have."""
    return {"packs": MAX_UPLOAD, "checkpoints": MAX_COMMIT}.get(route.rpartition("/")[2], MAX_BODY)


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


def _is_taken_as_it_is(hint: Any) -> bool:
    """A user's own data, and scalars: a newer server may send a status that is new to us."""
    if get_origin(hint) is dict:
        return get_args(hint)[1] is Any
    return hint in (Any, str, int, bool) or get_origin(hint) is Literal


_codec = cattrs.Converter(detailed_validation=False)
_codec.register_unstructure_hook_factory(
    dataclasses.is_dataclass,
    lambda record: make_dict_unstructure_fn(record, _codec, _cattrs_include_init_false=True),
)
_codec.register_unstructure_hook(float, lambda x: x if math.isfinite(x) else json.dumps(x))
_codec.register_unstructure_hook(datetime, datetime.isoformat)
_codec.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
_codec.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
_codec.register_structure_hook(bytes, lambda text, _: base64.b64decode(text, validate=True))
_codec.register_unstructure_hook_func(_is_taken_as_it_is, _wrap)
_codec.register_structure_hook_func(_is_taken_as_it_is, lambda data, _: _unwrap(data))
_codec.register_structure_hook(int, lambda data, _: _unwrap(data))  # From 2**53 on it is wrapped.
encode, decode = _codec.unstructure, _codec.structure
"""Each takes a value and its type. Fields that a newer server has added are ignored."""


def dumps(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()
