"""A client's side of a save: its job on the server, and the packs that it sends or writes."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorkeep.backend.http.connection import Connection, Streamed, batched
from tensorkeep.backend.http.link import Link
from tensorkeep.backend.http.shared_store import SharedStore
from tensorkeep.errors import MismatchError, TensorkeepError, UnavailableError
from tensorkeep.periodic import PeriodicTask
from tensorkeep.settings import lifetime
from tensorkeep.store import frames, layout
from tensorkeep.store.base import Store
from tensorkeep.store.draft import Content, Written
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import PACK_SIZE, Pack, PackWriter
from tensorkeep.store.writer import MAX_BLOBS, Outgoing, fill, write_blobs

log = logging.getLogger("tensorkeep")

_UPLOAD_SIZE = 64 << 20
"""Smaller than a local pack, since an upload that fails is sent again from its start."""
_TRIES = 3


class _RemoteJob:
    """The `Outlet` of a job on a server. Each pack that it sends gets a job of its own there."""

    def __init__(self, server: Connection, project: str, link: Link, coded: bool) -> None:
        self._server, self._project, self._coded = server, project, coded
        self._meter, self.sent = link.coded if coded else link.raw, 0
        self.id = server.ask("POST", "jobs", str, body={"project": project})
        self._jobs = [self.id]
        self._store: Store | None = None
        self._numbers = itertools.count(1)
        self.pack_size = _UPLOAD_SIZE

    def use(self, shared: SharedStore) -> None:
        self._store = shared.for_job(self._project, self.id)
        self.pack_size = PACK_SIZE if self._store else _UPLOAD_SIZE

    def tell(self, verb: str) -> None:
        body = {"project": self._project, "jobs": list(self._jobs)}
        self._server.tell("POST", f"jobs/{verb}", body=body, retry=False)

    def _ask(self, verb: str, ids: Sequence[str]) -> list[str]:
        body = {"project": self._project, "job": self.id, "blobs": ids}
        return self._server.ask("POST", f"jobs/{verb}", list[str], body=body)

    def _sift(self, verb: str, ids: Collection[str]) -> list[str]:
        return [i for batch in batched(list(ids), MAX_BLOBS) for i in self._ask(verb, batch)]

    def stored(self, ids: Collection[str]) -> Collection[str]:
        return self._sift("stored", ids)

    def pin(self, ids: Collection[str]) -> Collection[str]:
        return self._sift("pin", ids)

    def write_pack(self, blobs: Iterable[Outgoing]) -> Pack:
        if self._store is None:
            listed = list(blobs)
            size = sum(blob.content.size for blob in listed)
            with self._meter:
                name = (self._coded and self._send_deltas(listed)) or self._send_whole(listed)
                self._meter.size += size
            self.sent += size
            return Pack(name, 0, [])
        try:
            with ExitStack() as failure:
                pack = PackWriter(self._store, layout.pack(self.id, next(self._numbers)))
                failure.callback(pack.abort)
                done = fill(pack, blobs)
                failure.pop_all()
        except UnavailableError:
            # This raises if the job has expired: then `gc` took the file, and the disk is sound.
            self._ask("stored", [])
            raise
        return done

    def _send(self, body: Streamed) -> str | None:
        """The pack's name. None if the server did not arrive at the blobs' hashes."""
        try:
            name = self._server.ask(
                "POST", "packs", str, query={"project": self._project}, body=body
            )
        except MismatchError:
            return None
        self._jobs.append(layout.job_of(name) or "")
        return name

    def _send_deltas(self, blobs: list[Outgoing]) -> str | None:
        """None if the server has none of their bases, or has lost one since it said so."""
        bases = {*self.stored({base.id for b in blobs if (base := b.content.base) and base.id})}
        return self._send(Streamed(lambda: frames.encode(blobs, bases), None)) if bases else None

    def _send_whole(self, blobs: list[Outgoing]) -> str:
        for _ in range(_TRIES):
            if name := self._send(Streamed(lambda: frames.encode(blobs), frames.length(blobs))):
                return name
        raise UnavailableError(
            f"Tensors arrived changed at {self._server.label} {_TRIES} times, so nothing was "
            "saved. Check the network, and any proxy in front of the server."
        )


@contextmanager
def sending(
    server: Connection, shared: SharedStore, link: Link, project: str, contents: Sequence[Content]
) -> Iterator[Written]:
    """Write the contents under a job, which is withdrawn if the block raises before a commit."""
    coded = any(content.base for content in contents) and link.plan()[1]
    job = _RemoteJob(server, project, link, coded)
    try:
        with PeriodicTask(lambda: job.tell("renew"), lifetime() / 4):
            job.use(shared)
            written = write_blobs(job, contents)
            # Only copies, whose ids are known, have a use for this. A trainer needs no cache.
            if job.sent and any(content.id for content in contents):
                link.settle(job.sent)
            yield written
    except BaseException:
        try:
            job.tell("withdraw")
        except TensorkeepError as error:
            log.warning("A failed save left files for `tensorkeep gc`: %s", error)
        raise


def commit_fields(manifest: Manifest, shares: Sequence[Written]) -> dict[str, Any]:
    """What a request says of the shares that it commits."""
    return {
        "jobs": [share.job for share in shares],
        "packs": [pack.name for share in shares for pack in share.packs],
        "manifest": manifest.to_bytes().decode(),
    }
