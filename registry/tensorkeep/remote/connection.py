"""Requests to a tensorkeep server: the token, retries, and its errors as ours."""

import json
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from tensorkeep.errors import InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.remote import wire
from tensorkeep.settings import without_secrets

T = TypeVar("T")

_RETRY_SECONDS = 120
_TIMEOUT = httpx.Timeout(300, connect=10)
_ERRORS = {kind.__name__: kind for kind in wire.STATUS}


class _OutageError(UnavailableError):
    """The server, or what is in front of or behind it, may be restarting."""


class Connection:
    """Any thread may use it, and so may a forked process."""

    def __init__(self, url: str, token: str | None) -> None:
        self.label = without_secrets(url).rstrip("/")
        self._url = url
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
                base_url=f"{self._url.rstrip('/')}/v1/",
                headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
                timeout=_TIMEOUT,
            )
        return self._clients[os.getpid()]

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
        content = None if body is None else wire.dumps(body)
        if content and len(content) > wire.MAX_BODY:
            raise InvalidInputError(
                f"{self.label} takes requests of up to {wire.MAX_BODY >> 20} MiB, and this one "
                f"has {len(content) >> 20} MiB. Send less, or connect directly."
            )
        headers = {"Accept": accept, "Content-Type": "application/json"}
        deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.1
        while True:
            try:
                return self._once(
                    read, method, route, params=params, content=content, headers=headers
                )
            except _OutageError as error:
                if not (retry and self._reached) or time.monotonic() > deadline:
                    raise UnavailableError(str(error)) from None
            time.sleep(pause)
            pause = min(pause * 2, 2)

    def _once(self, read: Callable[[httpx.Response], T], *what: str, **how: Any) -> T:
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
        self._reached = True
        return result

    def _refusal(self, response: httpx.Response) -> TensorkeepError:
        with suppress(KeyError, TypeError, ValueError):
            failure = wire.decode(json.loads(response.read()), wire.Failure)
            kind = _OutageError if "Retry-After" in response.headers else _ERRORS[failure.error]
            self._reached = True
            return kind(failure.message)
        kind = _OutageError if response.status_code in (429, 502, 503, 504) else UnavailableError
        return kind(self._stranger(f"{response.status_code} {response.reason_phrase}"))

    def _stranger(self, answer: str) -> str:
        return (
            f"{self.label} answered {answer}, not as a tensorkeep server does. Check that the URL "
            "is that of `tensorkeep serve`, and any proxy in front of it."
        )
