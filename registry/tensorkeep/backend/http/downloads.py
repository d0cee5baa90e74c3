"""Blocks from a server, by way of the cache. Each is checked again on arrival.

On a slow link, a block comes as its difference from one that the cache has. The cache keeps a note
of the checkpoints of each run that it has seen, and the server says which of their blobs match.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate

import httpx

from tensorkeep.backend.http import deltas, wire
from tensorkeep.backend.http.connection import Connection
from tensorkeep.backend.http.link import Link, Meter
from tensorkeep.errors import CorruptError, InvalidInputError
from tensorkeep.records import Checkpoint
from tensorkeep.store import delta
from tensorkeep.store.cache import Cache
from tensorkeep.store.packs import BLOCK, RAW, SEAL, Wanted, seal
from tensorkeep.store.threads import share
from tensorkeep.tasks import check_abandoned

_STREAMS = 4
_TRIES = 3

_Chosen = dict[tuple[str, int], tuple[str, int]]
"""By a block's blob and start: the blob that is its base, and the width of an element."""


def _batches(blocks: Sequence[Wanted], limit: int) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    size = 0
    for block in blocks:
        if len(batch) == wire.MAX_BLOCKS or size + len(block.into) > limit:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += len(block.into)
    if batch:
        yield batch


def _take(blocks: list[Wanted], size: int) -> list[Wanted]:
    """Remove `size` bytes of blocks from the list: the smallest, which overshoot that least."""
    count = len(blocks)
    if _size(blocks) > size:
        blocks.sort(key=lambda block: len(block.into))
        count = bisect_left(list(accumulate(len(block.into) for block in blocks)), size) + 1
    taken, blocks[:count] = blocks[:count], []
    return taken


def _size(blocks: Sequence[Wanted]) -> int:
    return sum(len(block.into) for block in blocks)


class _Body:
    """A reply, read into place piece by piece as it arrives."""

    def __init__(self, response: httpx.Response) -> None:
        self._chunks, self._rest = response.iter_bytes(), memoryview(b"")

    def fill(self, place: memoryview) -> bool:
        """False if the reply ends first."""
        while place:
            if not (rest := self._rest or memoryview(next(self._chunks, b""))):
                return False
            count = min(len(place), len(rest))
            place[:count], self._rest, place = rest[:count], rest[count:], place[count:]
        return True

    def take(self, size: int) -> memoryview:
        """Empty if the reply ends first."""
        place = memoryview(bytearray(size))
        return place if self.fill(place) else place[:0]

    def finish(self) -> None:
        """Only a connection whose reply was read to the end is used again."""
        deque(self._chunks, 0)


def _receive(batch: list[Wanted], meter: Meter, response: httpx.Response) -> bool:
    """Copy the reply to where the blocks belong. False if any of them fails its checksum."""
    body, seals = _Body(response), []
    # The server has the whole reply ready before it sends the headers, so this times the link.
    with meter:
        for block in batch:
            body.fill(block.into)
            seals.append(bytes(body.take(SEAL)))
            meter.size += len(block.into)
    body.finish()
    return all(tail == seal(block.into) for block, tail in zip(batch, seals, strict=True))


class Downloads:
    def __init__(self, server: Connection, cache: Cache) -> None:
        # One checkpoint may be read in many calls, a window at a time.
        self._of = lru_cache(4)(partial(_Download, server, cache, Link(cache)))

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        self._of(checkpoint).read(wanted)


class _Download:
    """The reads of one checkpoint."""

    def __init__(
        self, server: Connection, cache: Cache, link: Link, checkpoint: Checkpoint
    ) -> None:
        self._server, self._cache, self._link, self._checkpoint = server, cache, link, checkpoint
        run = f"{checkpoint.project}/{checkpoint.run}"
        self._held = [each for each in cache.note(run).decode().split() if each != checkpoint.id]
        cache.keep_note(run, " ".join([checkpoint.id, *self._held][: deltas.MAX_HELD]).encode())

    def read(self, wanted: Sequence[Wanted]) -> None:
        missing = self._cache.fill(wanted)
        while missing:
            limit, coded = self._link.plan()
            rest = blocks = _take(missing, limit if self._held else _size(missing))
            if coded and self._held and (chosen := self._choose(blocks)):
                with self._link.coded:
                    rest = self._coded(blocks, chosen)
            share(self._fetch_all_raw, _batches(rest, wire.MAX_BLOCK_BYTES), _STREAMS)
            self._link.settle(_size(blocks))

    def _fetch_all_raw(self, batches: Iterator[list[Wanted]]) -> None:
        for batch in batches:
            self._fetch_raw(batch)

    def _fetch_raw(self, batch: list[Wanted]) -> None:
        body = {"ref": self._checkpoint.ref, "blocks": [[b.blob, b.start // BLOCK] for b in batch]}
        for _ in range(_TRIES):
            receive = partial(_receive, batch, self._link.raw)
            if self._server.call("POST", "blocks", receive, body=body, accept=wire.BINARY):
                return self._cache.keep(batch)
        raise CorruptError(
            f"a block failed its checksum {_TRIES} times on the way from {self._server.label}"
        )

    @cached_property
    def _bases(self) -> dict[str, deltas.Bases]:
        query = {"ref": self._checkpoint.ref, "held": ",".join(self._held)}
        try:
            return self._server.get("bases", dict[str, deltas.Bases], **query)
        except InvalidInputError:  # An older server has no such route.
            return {}

    def _choose(self, blocks: list[Wanted]) -> _Chosen:
        chosen = {}
        for blob, start, _ in blocks:
            found = self._bases.get(blob, deltas.Bases(1, []))
            if base := next((each for each in found.blobs if self._cache.has(each, start)), None):
                chosen[blob, start] = base, found.width
        return chosen

    def _coded(self, blocks: list[Wanted], chosen: _Chosen) -> list[Wanted]:
        """Fetch blocks as deltas. Returns those that did not come out right."""
        failed: list[Wanted] = []

        def work(batches: Iterator[list[Wanted]]) -> None:
            for batch in batches:
                failed.extend(self._fetch_coded(chosen, batch))

        limit = min(_size(blocks) // _STREAMS + BLOCK, deltas.MAX_BYTES)
        share(work, _batches(blocks, limit), _STREAMS)
        return failed

    def _fetch_coded(self, chosen: _Chosen, batch: list[Wanted]) -> list[Wanted]:
        bases = [chosen.get(block[:2], (None, 1)) for block in batch]
        asked = [[b.blob, b.start // BLOCK, *base] for b, base in zip(batch, bases, strict=True)]
        body = {"ref": self._checkpoint.ref, "blocks": asked}
        receive = partial(self._receive_coded, batch, [base for base, _ in bases])
        try:
            return self._server.call("POST", "deltas", receive, body=body, accept=wire.BINARY)
        except InvalidInputError:  # An older server, beside a newer one behind a load balancer.
            return batch

    def _receive_coded(
        self, batch: list[Wanted], bases: list[str | None], response: httpx.Response
    ) -> list[Wanted]:
        body, failed = _Body(response), list[Wanted]()
        for index, (block, base) in enumerate(zip(batch, bases, strict=True)):
            check_abandoned()
            head = body.take(deltas.HEAD.size)
            codec, length, expected = deltas.HEAD.unpack(head) if head else (RAW, 0, b"")
            if not 0 < length <= len(block.into):
                return failed + batch[index:]
            if codec == RAW:
                body.fill(block.into[:length])
            else:
                coded = body.take(length)
                if base and self._cache.peek(block._replace(blob=base)):
                    with suppress(CorruptError):
                        delta.decode(coded, codec, block.into)
            if seal(block.into) == expected:
                self._cache.keep([block])
                self._link.coded.size += len(block.into)
            else:
                failed.append(block)
        body.finish()
        return failed
