"""`Bytes`, on a server. The blocks move in `downloads.py`, `uploads.py` and `shared_store.py`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import httpx

from tensorkeep.backend.http.connection import Connection, HttpTopic
from tensorkeep.backend.http.downloads import Downloads
from tensorkeep.backend.http.link import Link
from tensorkeep.backend.http.runs import writing
from tensorkeep.backend.http.shared_store import SharedStore
from tensorkeep.backend.http.uploads import commit_fields, sending
from tensorkeep.backend.interface import RunHandle
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.store.cache import Cache
from tensorkeep.store.draft import Content, Draft, Written, again_if_expired
from tensorkeep.store.manifest import Label, Manifest
from tensorkeep.store.packs import Wanted


@contextmanager
def _gone_as_corrupt() -> Iterator[None]:
    """Report a checkpoint that is freed during a read as CorruptError, as a missing file is.

    That is the error on which `reading` starts again.
    """
    try:
        yield
    except NotFoundError as error:
        raise CorruptError(str(error).rstrip(".")) from None


class HttpBytes(HttpTopic):
    def __init__(self, server: Connection, saved: set[str]) -> None:
        """`saved` gets the attempts that have saved a checkpoint."""
        super().__init__(server)
        self._saved, self._shared = saved, SharedStore(server)
        cache = Cache(server.label)
        self._downloads, self._uplink = Downloads(server, cache), Link(cache, upward=True)

    def reads_survive_removal(self) -> bool:
        return False

    def reads_are_downloads(self) -> bool:
        return self._shared.find() is None

    def manifest(self, checkpoint: Checkpoint) -> Manifest:
        with _gone_as_corrupt():
            query = {"ref": checkpoint.ref}
            data = self.server.call("GET", "manifest", httpx.Response.read, query=query)
        return Manifest.from_bytes(data, checkpoint.id)

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        with _gone_as_corrupt():
            if not self._shared.read(checkpoint, wanted):
                self._downloads.read(checkpoint, wanted)

    def save(self, run: RunHandle, draft: Draft, label: Label, created: float | None) -> Checkpoint:
        def attempt() -> Checkpoint:
            with self.write_share(label.project, draft.contents) as written:
                return self.commit(run, draft.manifest(written, label, created), [written])

        return again_if_expired(attempt)

    def write_share(
        self, project: str, contents: Sequence[Content]
    ) -> AbstractContextManager[Written]:
        return sending(self.server, self._shared, self._uplink, project, contents)

    def commit(self, run: RunHandle, manifest: Manifest, shares: Sequence[Written]) -> Checkpoint:
        if manifest.label.file is None:
            self._saved.add(run.token)
        body = writing(run) | commit_fields(manifest, shares)
        return self.server.ask("POST", "checkpoints", Checkpoint, body=body)
