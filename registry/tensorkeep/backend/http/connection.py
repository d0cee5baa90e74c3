"""Requests to a tensorkeep server: the token, retries, and its errors as ours."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeVar

import httpx

from tensorkeep.backend.http import wire
from tensorkeep.errors import InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.settings import only_directly, without_secrets
from tensorkeep.store.draft import JobExpiredError
from tensorkeep.tasks import Detached, check_abandoned

T = TypeVar("T")

_RETRY_SECONDS = 120
_TIMEOUT = httpx.Timeout(300, connect=10)
_BRIEF_TIMEOUT = httpx.Timeout(30, connect=10)
"""For what is not retried, such as a renewal: another comes soon."""
_ERRORS = {kind.__name__: kind for kind in wire.STATUS}

# httpx logs each request at INFO, which Hydra and others print. Hide ours, and only ours.
_requesting = ContextVar("requesting", default=False)
logging.getLogger("httpx").addFilter(
    lambda note: note.levelno > logging.INFO or not _requesting.get()
)


class _OutageError(UnavailableError):
    """The server, or what is in front of or behind it, may be restarting."""


class Streamed(NamedTuple):
    """A body that is made as it is sent, and made again for each try."""

    parts: Callable[[], Iterable[bytes | memoryview]]
    length: int | None


def batched(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _until_abandoned(parts: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for part in parts:
        check_abandoned()
        yield part


class Connection:
    """Any thread may use it, and so may a forked process."""

    def __init__(self, url: str, token: str | None) -> None:
        self.label = without_secrets(url).rstrip("/")
        self.url = url
        self._token = (token or os.environ.get("TENSORKEEP_TOKEN") or "").strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise InvalidInputError(
                "The token has spaces or other characters that no token has. "
                "Give just the line that `tensorkeep token create` printed."
            )
        self._clients: dict[int, httpx.Client] = {}
        self._reached = False

    @property
    def _client(self) -> httpx.Client:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = httpx.Client(
                base_url=f"{self.url.rstrip('/')}/v1/",
                headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            )
        return self._clients[os.getpid()]

    def get(self, route: str, kind: type[T], **query: Any) -> T:
        return self.ask("GET", route, kind, query=query)

    def ask(self, method: str, route: str, kind: type[T], **options: Any) -> T:
        """A `call` whose reply is JSON of that type."""
        return self.call(
            method, route, lambda r: wire.decode(json.loads(r.read()), kind), **options
        )

    def tell(self, method: str, route: str, **options: Any) -> None:
        """A `call` whose reply is empty."""
        self.call(method, route, httpx.Response.read, **options)

    def call(
        self,
        method: str,
        route: str,
        read: Callable[[httpx.Response], T],
        *,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        accept: str = "application/json",
        retry: bool = True,
    ) -> T:
        """Once the server has answered, an outage is ridden out: every route is safe to repeat."""
        params = {name: str(value) for name, value in (query or {}).items() if value is not None}
        headers = {"Accept": accept, "Content-Type": "application/json"}
        if isinstance(body, Streamed):
            size, headers["Content-Type"] = body.length or 0, wire.BINARY
            if body.length is not None:
                headers["Content-Length"] = str(size)
        else:
            body = None if body is None else wire.dumps(body)
            size = len(body or b"")
        if size > wire.limit(route):
            raise InvalidInputError(
                f"{self.label} takes requests of up to {wire.limit(route) >> 20:,} MiB, and this "
                f"one has {size >> 20:,} MiB. Send less, or connect directly."
            )
        how = {
            "params": params,
            "headers": headers,
            "timeout": _TIMEOUT if retry else _BRIEF_TIMEOUT,
        }
        deadline, pause = None, 0.1
        while True:
            content = _until_abandoned(body.parts()) if isinstance(body, Streamed) else body
            try:
                return self._once(read, method, route, content=content, **how)
            except _OutageError as error:
                # Counted from the first failure, which may itself have been a long silence.
                deadline = deadline or time.monotonic() + _RETRY_SECONDS
                if not (retry and self._reached) or time.monotonic() > deadline:
                    raise UnavailableError(str(error)) from None
            time.sleep(pause)
            check_abandoned()
            pause = min(pause * 2, 2)

    def _once(self, read: Callable[[httpx.Response], T], *what: str, **how: Any) -> T:
        before = _requesting.set(True)
        try:
            with self._client.stream(*what, **how) as response:
                if not response.is_success:
                    raise self._refusal(response)
                result = read(response)
        except httpx.RequestError as error:
            raise _OutageError(
                f"Cannot reach {self.label}: {str(error) or type(error).__name__}. "
                "Check the URL, and that `tensorkeep serve` is running there."
            ) from None
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise InvalidInputError(f"Cannot form a request to {self.label}: {error}.") from None
        except (KeyError, TypeError, ValueError):
            raise UnavailableError(self._stranger("something else")) from None
        finally:
            _requesting.reset(before)
        self._reached = True
        return result

    def _refusal(self, response: httpx.Response) -> TensorkeepError:
        status = response.status_code
        with suppress(KeyError, TypeError, ValueError):
            failure = wire.decode(json.loads(response.read()), wire.Failure)
            kind = _OutageError if "Retry-After" in response.headers else _ERRORS[failure.error]
            self._reached = True
            if status == wire.EXPIRED:
                return JobExpiredError()
            if status in (404, 405) and kind is InvalidInputError:
                return kind(
                    f"{self.label} does not offer this call. Check the URL's path, or upgrade "
                    "tensorkeep there."
                )
            return kind(failure.message)
        if status == 413:
            return InvalidInputError(
                f"{self.label} refused a request as too large. Raise the limit on bodies of the "
                "proxy in front of it: an upload has 64 MiB and one tensor more."
            )
        # A server that is shutting down answers a bare 500 to the requests that it gives up.
        kind = _OutageError if status in (429, 500, 502, 503, 504) else UnavailableError
        return kind(self._stranger(f"{status} {response.reason_phrase}"))

    def _stranger(self, answer: str) -> str:
        return (
            f"{self.label} answered {answer}, not as a tensorkeep server does. Check that the URL "
            "is that of `tensorkeep serve`, and any proxy in front of it."
        )


class HttpTopic(Detached):
    def __init__(self, server: Connection) -> None:
        self.server = server


def not_offered(topic: HttpTopic, *_: Any, **__: Any) -> NoReturn:
    """Stands for each call that has no route."""
    raise only_directly(topic.server.url)
