"""The routes that send a checkpoint's weights as a safetensors file, and its manifest."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Annotated
from urllib.parse import urlencode

from blake3 import blake3
from fastapi import APIRouter, Query, Request, Response

from tensorkeep.backend.leases import leased_if_possible
from tensorkeep.backend.reads import damaged, open_stored
from tensorkeep.errors import (
    ConflictError,
    CorruptError,
    InvalidInputError,
)
from tensorkeep.records import Checkpoint
from tensorkeep.server import secrets
from tensorkeep.server.access import Caller
from tensorkeep.server.replies import Ref, failure
from tensorkeep.server.streams import BYTES, Stream
from tensorkeep.weights.safetensors_file import SafetensorsFile

router = APIRouter(prefix="/v1", tags=["Load"])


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


@router.get("/weights", response_class=Response, responses=BYTES)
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
    asked, holder = request.headers, caller.holder("a download")
    with ExitStack() as held:
        found, key = caller.with_key(ref, key)
        checkpoint = leased_if_possible(caller.backend, found, held, holder)
        try:
            file = SafetensorsFile(open_stored(caller.backend, checkpoint), key, strip or ())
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
            return Stream((), file.size, headers=headers)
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
        return Stream(chain(first, chunks), stop - start, status, headers, held.pop_all())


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
    found = caller.backend.bytes.manifest(caller.backend.checkpoints.get(caller.ref(ref)))
    found = secrets.hidden_in(found) if caller.token.hide_secrets else found
    return Response(found.to_bytes(), media_type="application/json")
