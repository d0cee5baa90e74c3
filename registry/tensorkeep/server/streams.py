"""Replies that are bytes."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tensorkeep.backend.http import wire
from tensorkeep.errors import (
    TensorkeepError,
)

log = logging.getLogger("tensorkeep")

_SLICE = 1 << 20
BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {wire.BINARY: {}}}}


class Stream(StreamingResponse):
    """A body that a failure cuts short cannot pass for a whole one.

    It falls short of its `length`, or with None for that, lacks its last chunk.
    """

    def __init__(
        self,
        parts: Iterable[bytes | memoryview],
        length: int | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        held: ExitStack | None = None,
    ) -> None:
        known = {} if length is None else {"Content-Length": str(length)}
        super().__init__(parts, status, {**(headers or {}), **known}, wire.BINARY)
        self._held = held

    async def stream_response(self, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        try:
            async for part in self.body_iterator:
                # In slices, so that a slow client holds up the reading and nothing piles up.
                for start in range(0, len(part), _SLICE):
                    body = part[start : start + _SLICE]
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except TensorkeepError as error:
            log.error("A download was cut off: %s", error)
        else:
            await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._held:
                await run_in_threadpool(self._held.close)
