"""Records and errors as HTTP responses."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

from fastapi import Query, Response

from tensorkeep.backend.http import wire
from tensorkeep.catalog.database import DisconnectedError
from tensorkeep.errors import CorruptError, InvalidInputError, TensorkeepError
from tensorkeep.server.access import ForbiddenError
from tensorkeep.store import tree
from tensorkeep.store.draft import JobExpiredError

T = TypeVar("T")
_SPECIAL = {ForbiddenError: 403, JobExpiredError: wire.EXPIRED}

Ref = Annotated[
    str, Query(description="Such as `run`, `project/run@1200`, `run@best` or `models:/name@alias`.")
]


def reply(
    value: Any, hint: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(wire.dumps(wire.encode(value, hint)), status, headers, "application/json")


def as_json(route: Callable[..., Any]) -> Callable[..., Response]:
    """Send what the route returns in the wire's format. Its annotation still documents it."""
    hint = get_type_hints(route)["return"]

    @wraps(route)
    def encoded(**arguments: Any) -> Response:
        return reply(route(**arguments), hint)

    return encoded


def decoded(data: Any, kind: type[T], what: str = "Each object in the request") -> T:
    """A part of a request that is in the wire's format."""
    try:
        value = wire.decode(data, kind)
        tree.encode(value)
        if isinstance(value, get_origin(kind) or kind):
            return value
    except (CorruptError, InvalidInputError, LookupError, RecursionError, TypeError, ValueError):
        pass
    raise InvalidInputError(
        f"{what} must be an object of plain JSON, at most {tree.MAX_DEPTH} levels deep."
    )


def failure(
    error: TensorkeepError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    kind = next(kind for kind in wire.STATUS if isinstance(error, kind))
    if isinstance(error, DisconnectedError):
        headers = {"Retry-After": "1"}
    status = status or _SPECIAL.get(type(error), wire.STATUS[kind])
    return reply(wire.Failure(kind.__name__, str(error)), wire.Failure, status, headers)
