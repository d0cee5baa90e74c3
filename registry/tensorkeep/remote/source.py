"""The source that asks a server."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx

from tensorkeep import records
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.remote import wire
from tensorkeep.remote.connection import Connection
from tensorkeep.store.cache import Cache
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import BLOCK, Wanted
from tensorkeep.store.threads import share

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series

_STREAMS = 4
_TRIES = 3


def _batches(blocks: Sequence[Wanted]) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    size = 0
    for block in blocks:
        if len(batch) == wire.MAX_BLOCKS or size + len(block.into) > wire.MAX_BLOCK_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += len(block.into)
    if batch:
        yield batch


def _receive(batch: list[Wanted], response: httpx.Response) -> bool:
    """Copy the reply to where the blocks belong. False if any of them fails its checksum."""
    seals = [memoryview(bytearray(wire.SEAL)) for _ in batch]
    places = [
        place for block, seal in zip(batch, seals, strict=True) for place in (block.into, seal)
    ]
    places.reverse()
    for data in response.iter_bytes():
        chunk = memoryview(data)
        while chunk and places:
            place = places.pop()
            count = min(len(place), len(chunk))
            place[:count], chunk = chunk[:count], chunk[count:]
            if count < len(place):
                places.append(place[count:])
    return not places and all(s == wire.seal(b.into) for b, s in zip(batch, seals, strict=True))


@contextmanager
def _expected() -> Iterator[None]:
    """Bytes that were freed under a read fail as a missing file does, so that it starts again."""
    try:
        yield
    except NotFoundError as error:
        raise CorruptError(str(error).rstrip(".")) from None


class Remote:
    local = False

    def __init__(self, server: Connection) -> None:
        self._server = server
        self._cache = Cache(server.label)

    def _ask(self, method: str, route: str, hint: Any, **options: Any) -> Any:
        def read(response: httpx.Response) -> Any:
            response.read()
            return wire.decode(response.json(), hint)

        return self._server.call(method, route, read, **options)

    def _get(self, route: str, hint: Any, **query: Any) -> Any:
        return self._ask("GET", route, hint, query=query)

    def _list(self, route: str, record: Any, **query: Any) -> list[Any]:
        return list(self._get(route, list[record], **query))

    def runs(self, target: Target | None) -> list[records.RunInfo]:
        return self._list("runs", records.RunInfo, target=target)

    def attempts(self, run: Target) -> list[records.Attempt]:
        return self._list("attempts", records.Attempt, run=run)

    def checkpoints(self, run: Target) -> list[Checkpoint]:
        return self._list("checkpoints", Checkpoint, run=run)

    def attachments(self, target: Target | None) -> list[records.Attachment]:
        return self._list("attachments", records.Attachment, target=target)

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series":
        import numpy as np

        from tensorkeep.metrics.series import Series

        def read(response: httpx.Response) -> Series:
            steps, values, times = np.frombuffer(bytearray(response.read()), "<i8").reshape(3, -1)
            return Series(steps, values.view("<f8"), times.view("<f8"))

        query = {"run": run, "metric": metric, "abandoned": bool(abandoned)}
        return self._server.call("GET", "series", read, query=query, accept=wire.BINARY)

    def get(self, ref: str) -> Checkpoint:
        checkpoint: Checkpoint = self._get("checkpoint", Checkpoint, ref=ref)
        return checkpoint

    def evaluations(self, ref: str) -> list[records.Evaluation]:
        return self._list("evaluations", records.Evaluation, ref=ref)

    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        return dict(self._get("policies", dict[str, dict[str, Any]], target=target))

    def explain(self, target: Target | None) -> records.Plan:
        plan: records.Plan = self._get("plan", records.Plan, target=target)
        return plan

    def trash(self, target: Target | None) -> list[records.Trashed]:
        return self._list("trash", records.Trashed, target=target)

    def audit(self, target: Target | None, limit: int) -> list[records.Event]:
        return self._list("audit", records.Event, target=target, limit=limit)

    def usage(self) -> list[records.Usage]:
        return self._list("usage", records.Usage)

    def status(self) -> records.Status:
        status: records.Status = self._get("status", records.Status)
        return status

    def manifest(self, checkpoint: Checkpoint) -> Manifest:
        with _expected():
            query = {"ref": checkpoint.ref}
            data = self._server.call("GET", "manifest", httpx.Response.read, query=query)
        return Manifest.from_bytes(data, checkpoint.id)

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        def work(batches: Iterator[list[Wanted]]) -> None:
            for batch in batches:
                self._fetch(checkpoint, batch)

        with _expected():
            self._cache.read(wanted, lambda blocks: share(work, _batches(blocks), _STREAMS))

    def _fetch(self, checkpoint: Checkpoint, batch: list[Wanted]) -> None:
        body = {"ref": checkpoint.ref, "blocks": [[b.blob, b.start // BLOCK] for b in batch]}
        for _ in range(_TRIES):
            receive = partial(_receive, batch)
            if self._server.call("POST", "blocks", receive, body=body, accept=wire.BINARY):
                return
        raise CorruptError(
            f"a block failed its checksum {_TRIES} times on the way from {self._server.label}"
        )

    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        body = {"ref": ref, "holder": holder}
        checkpoint: Checkpoint = self._ask("PUT", f"leases/{hold}", Checkpoint, body=body)
        return checkpoint

    def renew(self, hold: str) -> bool:
        try:
            self._server.call("PATCH", f"holds/{hold}", httpx.Response.read, retry=False)
        except NotFoundError:
            return False
        return True

    def release(self, hold: str) -> None:
        self._server.call("DELETE", f"holds/{hold}", httpx.Response.read, retry=False)

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        body = {
            "ref": ref,
            "name": name,
            "metrics": wire.encode(metrics, dict[str, float]),
            "details": wire.encode(dict(details or {}), Any),
            "error": error,
        }
        checkpoint: Checkpoint = self._ask("POST", "evaluations", Checkpoint, body=body)
        return checkpoint

    def watch(self, hold: str, run: Target, name: str) -> None:
        body = {"run": str(run), "name": name}
        self._server.call("PUT", f"watchers/{hold}", httpx.Response.read, body=body)

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        claim = self._ask("PUT", f"claims/{hold}", wire.Claim, body={"run": str(run), "name": name})
        return claim.checkpoint, claim.finished
