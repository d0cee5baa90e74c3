"""The routes that send blocks to our own client, raw or as differences from blocks that it has."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Query, Response
from pydantic import Field

from tensorkeep.backend.http import wire
from tensorkeep.backend.http.deltas import HEAD, MAX_BYTES, MAX_HELD, Bases
from tensorkeep.catalog import bases, blobs, checkpoints
from tensorkeep.errors import CorruptError, InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.records import Checkpoint
from tensorkeep.repository.blob_reader import committed_manifest
from tensorkeep.server.access import Caller
from tensorkeep.server.replies import Ref, as_json
from tensorkeep.server.routes.changes import Body
from tensorkeep.server.streams import BYTES, Stream
from tensorkeep.store import delta
from tensorkeep.store.packs import BLOCK, RAW, SEAL, Wanted, seal
from tensorkeep.weights.slots import slots

router = APIRouter(prefix="/v1", tags=["Load"])

_NEAREST = 3
"""More than one, since the client may have read the nearest only in part."""

_WINDOW = 2 * BLOCK
"""This much is read at a time for a reply of deltas, and as much again of their bases."""
_PART = 256 << 10
"""Coded blocks are sent once they make up this much, so that the client decodes meanwhile."""

_Number = Annotated[int, Field(ge=0)]


class Blocks(Body):
    ref: str
    blocks: list[tuple[str, _Number]] = Field(
        max_length=wire.MAX_BLOCKS, description="Pairs of a blob's id and the number of a block."
    )


class Deltas(Body):
    ref: str
    blocks: list[tuple[str, _Number, str | None, Literal[1, 2, 4, 8]]] = Field(
        max_length=wire.MAX_BLOCKS,
        description="A blob's id, the number of a block, the id of a base, and an element's width.",
    )


def _sizes(
    caller: Caller, checkpoint: Checkpoint, asked: Sequence[tuple[str, int]], limit: int
) -> list[int]:
    """The sizes of the blocks, which must be the checkpoint's own and fit in one reply."""
    ids = {blob for blob, _ in asked}
    own = caller.backend.repo.query(
        lambda tx: blobs.find(tx, ids & checkpoints.blobs_of(tx, [checkpoint.id]))
    )
    sizes = [min(own[b].size - number * BLOCK, BLOCK) if b in own else 0 for b, number in asked]
    if any(size <= 0 for size in sizes):
        raise NotFoundError(f"Some of the blocks asked for are no part of {checkpoint}.")
    if sum(sizes) > limit:
        raise InvalidInputError(f"Ask for at most {limit >> 20} MiB at a time.")
    return sizes


@router.post("/blocks", response_class=Response, responses=BYTES)
def blocks(caller: Caller, body: Blocks) -> Response:
    """Up to 16 MiB of a checkpoint's 4 MiB blocks, each followed by its xxh3-64, little-endian."""
    checkpoint = caller.backend.checkpoints.get(caller.ref(body.ref))
    sizes = _sizes(caller, checkpoint, body.blocks, wire.MAX_BLOCK_BYTES)
    reply = rest = np.empty(sum(sizes) + SEAL * len(sizes), np.uint8).data
    wanted, seals = [], []
    for (blob, number), size in zip(body.blocks, sizes, strict=True):
        wanted.append(Wanted(blob, number * BLOCK, rest[:size]))
        seals.append(rest[size : size + SEAL])
        rest = rest[size + SEAL :]
    caller.backend.bytes.read(checkpoint, wanted)
    for block, tail in zip(wanted, seals, strict=True):
        tail[:] = seal(block.into)
    return Stream([reply], len(reply))


@router.get("/bases")
@as_json
def matching_bases(
    caller: Caller,
    ref: Ref,
    held: Annotated[str, Query(description="Up to 64 ids of checkpoints, with commas between.")],
) -> dict[str, Bases]:
    """For each blob of a checkpoint, those that hold the same tensors in the nearest three held.

    An id that names no checkpoint of the same run is ignored.
    """
    checkpoint, repo = caller.backend.checkpoints.get(caller.ref(ref)), caller.backend.repo
    if len(ids := held.split(",")) > MAX_HELD:
        raise InvalidInputError(f"Name at most {MAX_HELD} checkpoints as held.")
    steps = repo.query(lambda tx: bases.steps(tx, checkpoint.id, ids))
    own = slots(caller.backend.bytes.manifest(checkpoint)) if steps else {}
    found: dict[str, Bases] = {}
    for other in sorted(steps, key=lambda each: abs(steps[each] - checkpoint.step))[:_NEAREST]:
        with suppress(CorruptError):  # It has been freed meanwhile, or is damaged.
            for place, theirs in slots(committed_manifest(repo, other)).items():
                if (ours := own.get(place)) and ours.blob != theirs.blob:
                    found.setdefault(ours.blob, Bases(ours.width, [])).blobs.append(theirs.blob)
    return found


class _Pair(NamedTuple):
    blob: str
    start: int
    size: int
    base: str | None
    width: int


@router.post("/deltas", response_class=Response, responses=BYTES)
def deltas(caller: Caller, body: Deltas) -> Response:
    """Up to 64 MiB of a checkpoint's blocks, each as its difference from that block of a base.

    Before each come its codec (1 byte), its length (4) and the xxh3-64 of its decoded bytes (8),
    little-endian. The codec is the width, or 0 for a raw block: that is the answer where the
    difference is no smaller, and for a base that is null, gone, or no part of the same run. The
    reply ends early if a block or its base cannot be read; ask `/v1/blocks` for the rest.
    """
    checkpoint = caller.backend.checkpoints.get(caller.ref(body.ref))
    sizes = _sizes(caller, checkpoint, [asked[:2] for asked in body.blocks], MAX_BYTES)
    named = {base for _, _, base, _ in body.blocks if base}
    usable = caller.backend.repo.query(lambda tx: bases.sizes(tx, checkpoint.id, named))
    pairs = deque[_Pair]()
    for (blob, number, base, width), size in zip(body.blocks, sizes, strict=True):
        fits = base and min(usable.get(base, 0) - number * BLOCK, BLOCK) == size
        pairs.append(_Pair(blob, number * BLOCK, size, base if fits else None, width))
    return Stream(_parts(partial(caller.backend.bytes.read, checkpoint), pairs), None)


def _parts(read: Callable[[list[Wanted]], None], pairs: deque[_Pair]) -> Iterator[memoryview]:
    windows = np.empty((2, _WINDOW), np.uint8)
    part = bytearray()
    while pairs:
        blocks, used = [], 0
        while pairs and used + pairs[0].size <= _WINDOW:
            blob, start, size, base, width = pairs.popleft()
            ours, theirs = (window[used : used + size].data for window in windows)
            blocks.append((Wanted(blob, start, ours), base and Wanted(base, start, theirs), width))
            used += size + -size % max(delta.WIDTHS)
        try:
            read([each for ours, theirs, _ in blocks for each in (ours, theirs) if each])
        except TensorkeepError:
            break
        for (_, _, data), other, width in blocks:
            codec, coded = delta.encode(data, other.into, width) if other else (RAW, data)
            part += HEAD.pack(codec, len(coded), seal(data))
            part += coded
            if len(part) >= _PART:
                yield memoryview(part)
                part = bytearray()
    yield memoryview(part)
