"""The server's own store, where this machine has it at the same path."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tensorkeep.backend.http import wire
from tensorkeep.backend.http.connection import Connection, batched
from tensorkeep.errors import CorruptError, InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.records import Checkpoint
from tensorkeep.repository.blob_reader import read_located
from tensorkeep.repository.identity import identity
from tensorkeep.store import layout
from tensorkeep.store.folder import FolderStore
from tensorkeep.store.packs import Blob, PackWriter, Wanted
from tensorkeep.store.writer import MAX_BLOBS

log = logging.getLogger("tensorkeep")


def _allowed() -> bool:
    text = os.environ.get("TENSORKEEP_SHARED_STORE") or "on"
    if text.lower() not in ("on", "off"):
        raise InvalidInputError(f"$TENSORKEEP_SHARED_STORE is {text!r}; set it to off, or to on.")
    return text.lower() == "on"


class SharedStore:
    """Where it cannot be used, for whatever reason, the bytes go through the server."""

    def __init__(self, server: Connection) -> None:
        self._server, self._warned = server, False

    @cached_property
    def _about(self) -> wire.About | None:
        with suppress(InvalidInputError):  # A server of the first release has no such route.
            return self._server.get("registry", wire.About)
        return None

    def find(self) -> FolderStore | None:
        if _allowed() and self._about and self._about.folder:
            store = FolderStore(Path(self._about.folder))
            with suppress(TensorkeepError):
                if (owner := identity(store)) and owner.registry == self._about.id:
                    return store
        return None

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> bool:
        """False if the server must be asked, which tells a blob that has moved from damage."""
        if (store := self.find()) is None:
            return False
        ids, located = {each.blob for each in wanted}, {}
        for batch in batched(list(ids), MAX_BLOBS):
            body = {"ref": checkpoint.ref, "blobs": batch}
            for row in self._server.ask("POST", "locations", list[wire.Location], body=body):
                located[row[0]] = Blob(*row[:5], bytes.fromhex(row[5]), row[6])
        with suppress(CorruptError, UnavailableError):
            if ids <= located.keys():
                read_located(store, located, wanted)
                return True
        return False

    def for_job(self, project: str, job: str) -> FolderStore | None:
        """The store, if what this process writes there reaches the server. It uses up pack 0.

        The identity file cannot tell: a copy of the store has it too, and so has a read-only mount.
        """
        if (store := self.find()) is None:
            return None
        name, cause = layout.pack(job, 0), None
        try:
            PackWriter(store, name).finish()
        except UnavailableError as error:
            cause = getattr(error.__cause__, "strerror", None) or str(error)
        # This raises if the job has expired: then `gc` took the file, and the store is sound.
        found = self._server.ask("POST", "jobs/probe", bool, body={"project": project, "job": job})
        if cause is None:
            # A probe that is repeated finds nothing, since the first has deleted the pack.
            if found or store.size(name) is None:
                return store
            with suppress(UnavailableError):
                store.delete(name)
        if not self._warned:
            self._warned = True
            log.warning(
                "Checkpoints go through the server, not straight to its store %s: %s. Let this "
                "user and the server's both write there, or set TENSORKEEP_SHARED_STORE=off.",
                *(store.url, cause or "the server cannot use what is written there"),
            )
        return None
