"""Records and errors as HTTP responses."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, get_type_hints

from fastapi import Query, Response

from tensorkeep.catalog.database import DisconnectedError
from tensorkeep.errors import TensorkeepError
from tensorkeep.remote import wire
from tensorkeep.remote.access import ForbiddenError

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


def failure(
    error: TensorkeepError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    kind = next(kind for kind in wire.STATUS if isinstance(error, kind))
    if isinstance(error, DisconnectedError):
        headers = {"Retry-After": "1"}
    status = status or (403 if isinstance(error, ForbiddenError) else wire.STATUS[kind])
    return reply(wire.Failure(kind.__name__, str(error)), wire.Failure, status, headers)
