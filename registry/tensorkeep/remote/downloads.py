"""The routes that send bytes: a safetensors file for any client, and blocks for ours."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Annotated, Any
from urllib.parse import urlencode

import numpy as np
from blake3 import blake3
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.types import Receive, Scope, Send

from tensorkeep.api.reading import damaged, holding, open_stored
from tensorkeep.catalog import blobs, checkpoints
from tensorkeep.errors import (
    ConflictError,
    CorruptError,
    InvalidInputError,
    NotFoundError,
    TensorkeepError,
    UnavailableError,
)
from tensorkeep.records import Checkpoint
from tensorkeep.remote import wire
from tensorkeep.remote.access import Access, Caller
from tensorkeep.remote.evaluating import Body
from tensorkeep.remote.replies import Ref, failure
from tensorkeep.store.layout import new_id
from tensorkeep.store.packs import BLOCK, Wanted
from tensorkeep.weights.safetensors_file import SafetensorsFile

log = logging.getLogger("tensorkeep")
router = APIRouter(prefix="/v1", tags=["Load"])

_SLICE = 1 << 20
_BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {wire.BINARY: {}}}}


class _Stream(StreamingResponse):
    """Has a Content-Length, so a body that a failure cuts short cannot pass for a whole one."""

    def __init__(
        self,
        parts: Iterable[bytes | memoryview],
        length: int,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        held: ExitStack | None = None,
    ) -> None:
        super().__init__(
            parts, status, {**(headers or {}), "Content-Length": str(length)}, wire.BINARY
        )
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


def _leased(caller: Access, ref: str, held: ExitStack) -> Checkpoint:
    hold = new_id()
    try:
        checkpoint = caller.direct.lease(hold, ref, caller.holder("a download"))
    except (UnavailableError, ConflictError):
        return caller.direct.get(ref)  # Where nothing can be written, reads go unleased.
    held.enter_context(holding(caller.direct, hold))
    return checkpoint


def _range(header: str, size: int) -> tuple[int, int] | None:
    """None for the whole file, which is also the answer to several ranges or a malformed one."""
    found = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header, re.IGNORECASE)
    first, last = found.groups() if found else ("", "")
    if not first:
        return (max(size - int(last), 0), size) if last else None
    if not last:
        return int(first), size
    return (int(first), min(int(last) + 1, size)) if int(first) <= int(last) else None


def _lists(header: str, tag: str) -> bool:
    return any(each.strip().removeprefix("W/") in (tag, "*") for each in header.split(","))


@router.get("/weights", response_class=Response, responses=_BYTES)
@router.head("/weights", include_in_schema=False)
def weights(
    caller: Caller,
    request: Request,
    ref: Ref,
    key: Annotated[str | None, Query(description="The entry that holds the weights.")] = None,
    strip: Annotated[list[str] | None, Query(description="Prefixes to take off names.")] = None,
) -> Response:
    """The model's weights with normalized names, as a safetensors file.

    It honours `Range`, `If-Range`, `If-Match` and `If-None-Match`. `Content-Location` is an address
    that names this checkpoint for good.
    """
    asked = request.headers
    with ExitStack() as held:
        checkpoint = _leased(caller, caller.ref(ref), held)
        try:
            file = SafetensorsFile(open_stored(caller.direct, checkpoint), key, strip or ())
        except CorruptError as error:
            raise damaged(checkpoint, error) from error
        # The header has the checkpoint's id and every name, and so decides all other bytes.
        tag = f'"{blake3(file.header).hexdigest(16)}"'
        exact = {"ref": checkpoint.ref, "key": [] if key is None else key, "strip": strip or []}
        headers = {
            "ETag": tag,
            "Accept-Ranges": "bytes",
            "Cache-Control": "private, no-cache",
            "Content-Disposition": 'attachment; filename="model.safetensors"',
            "Content-Location": f"weights?{urlencode(exact, doseq=True)}",
        }
        if not _lists(asked.get("If-Match", "*"), tag):
            moved = (
                f"{ref} now names {checkpoint}, which has another ETag. Start from the first byte."
            )
            return failure(ConflictError(moved), 412)
        if _lists(asked.get("If-None-Match", ""), tag):
            return Response(status_code=304, headers=headers)
        if request.method == "HEAD":
            return _Stream((), file.size, headers=headers)
        part = (
            _range(asked.get("Range", ""), file.size) if asked.get("If-Range", tag) == tag else None
        )
        start, stop = part or (0, file.size)
        if start >= stop:
            beyond = InvalidInputError(f"The range lies beyond the file's {file.size} bytes.")
            return failure(beyond, 416, {"Content-Range": f"bytes */{file.size}"})
        if part:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        chunks = _checked(checkpoint, file.chunks(start, stop))
        # The header and the first tensors are read now, while a failure can still be a status.
        first = iter([next(chunks), next(chunks, b"")])
        status = 206 if part else 200
        return _Stream(chain(first, chunks), stop - start, status, headers, held.pop_all())


def _checked(
    checkpoint: Checkpoint, chunks: Iterator[bytes | memoryview]
) -> Iterator[bytes | memoryview]:
    try:
        yield from chunks
    except CorruptError as error:
        raise damaged(checkpoint, error) from error


@router.get("/manifest")
def manifest(caller: Caller, ref: Ref) -> Response:
    """A checkpoint's manifest: the tree of its state, its tensors and their blobs."""
    found = caller.direct.manifest(caller.direct.get(caller.ref(ref)))
    return Response(found.to_bytes(), media_type="application/json")


class Blocks(Body):
    ref: str
    blocks: list[tuple[str, Annotated[int, Field(ge=0)]]] = Field(
        max_length=wire.MAX_BLOCKS, description="Pairs of a blob's id and the number of a block."
    )


@router.post("/blocks", response_class=Response, responses=_BYTES)
def blocks(caller: Caller, body: Blocks) -> Response:
    """Up to 16 MiB of a checkpoint's 4 MiB blocks, each followed by its xxh3-64, little-endian."""
    checkpoint = caller.direct.get(caller.ref(body.ref))
    ids = {blob for blob, _ in body.blocks}
    own = caller.direct.vault.query(
        lambda tx: blobs.find(tx, ids & checkpoints.blobs_of(tx, [checkpoint.id]))
    )
    sizes = [
        min(own[b].size - number * BLOCK, BLOCK) if b in own else 0 for b, number in body.blocks
    ]
    if any(size <= 0 for size in sizes):
        raise NotFoundError(f"Some of the blocks asked for are no part of {checkpoint}.")
    if sum(sizes) > wire.MAX_BLOCK_BYTES:
        raise InvalidInputError(f"Ask for at most {wire.MAX_BLOCK_BYTES >> 20} MiB at a time.")
    reply = rest = np.empty(sum(sizes) + wire.SEAL * len(sizes), np.uint8).data
    wanted, seals = [], []
    for (blob, number), size in zip(body.blocks, sizes, strict=True):
        wanted.append(Wanted(blob, number * BLOCK, rest[:size]))
        seals.append(rest[size : size + wire.SEAL])
        rest = rest[size + wire.SEAL :]
    caller.direct.read(checkpoint, wanted)
    for block, seal in zip(wanted, seals, strict=True):
        seal[:] = wire.seal(block.into)
    return _Stream([reply], len(reply))
