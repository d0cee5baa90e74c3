"""The MLflow mirror as the rest of tensorkeep sees it. MLflow itself runs in a worker process."""

import atexit
import logging
import os
import sys
import time
import weakref
from collections.abc import Collection
from typing import Any

from tensorkeep.catalog import outbox
from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.maintenance.protection import NO_ANSWER
from tensorkeep.records import Checkpoint, ModelVersion, SyncReport
from tensorkeep.tracking import names
from tensorkeep.tracking.link import Link
from tensorkeep.vault import sqlite_uris
from tensorkeep.vault.vault import MLFLOW_FILE, Vault

log = logging.getLogger("tensorkeep")

_CLOSE_SECONDS = 29.0
_UNREACHABLE_SECONDS = 4.5
_ASK_SECONDS = 60.0
_COMMAND_PATIENCE = 30.0
_REST_SECONDS = 30.0


def active_run() -> tuple[str, str] | None:
    """The tracking URI and id of the caller's active MLflow run."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or not hasattr(mlflow, "active_run") or (run := mlflow.active_run()) is None:
        return None
    return sqlite_uris.anchored(mlflow.get_tracking_uri()), run.info.run_id


class Mirror:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._link = Link(vault.url)
        self._uri: str | None = None
        self._silent_until: dict[str, float] = {}

    def wake(self) -> None:
        """New things wait in the catalog. Only the first call reads it, to learn where they go."""
        try:
            self._uri = self._uri or self._vault.mlflow_uri
            if self._uri:
                self._link.wake(self._uri)
                _woken[self] = os.getpid()
        except (OSError, TensorkeepError) as error:
            log.debug("The MLflow mirror was not woken: %s", error)

    def finish(self, run_id: int) -> None:
        """Give MLflow a short while to take the run's backlog."""
        try:
            if home := self._vault.mlflow_uri:
                uri = self._vault.query(lambda tx: outbox.destination(tx, run_id)) or home
                self._call(home, uri, "finish", run_id, limit=_CLOSE_SECONDS)
        except TensorkeepError as error:
            log.warning("%s Nothing is lost: `tensorkeep sync` sends what is left.", error)

    def sync(self) -> SyncReport:
        home = self._vault.mlflow_uri
        if home is None:
            return SyncReport(0, 0)
        sent = self._call(home, home, "sync", limit=None)
        return SyncReport(sent, self.backlog())

    def backlog(self) -> int:
        return self._vault.query(outbox.size) if self._vault.mlflow_uri else 0

    def registered(self, checkpoint_ids: Collection[str]) -> dict[str, str] | None:
        """Why each of those that a model version points at must stay; None for no answer."""
        ids, home = list(checkpoint_ids), self._vault.known_mlflow_uri
        if not ids or home is None:
            return {}
        found = self._ask(home, home, ids)
        if found is None:
            return None
        for uri, theirs in self._vault.query(lambda tx: outbox.other_mlflows(tx, ids)).items():
            answer = self._ask(home, uri, theirs)
            found = (dict.fromkeys(theirs, NO_ANSWER) if answer is None else answer) | found
        return found

    def promote(self, checkpoint: Checkpoint, name: str, alias: str | None) -> ModelVersion:
        names.check_promotion(name, alias)
        home = self._vault.mlflow_uri or self._refuse("promote a checkpoint")
        version = self._call(home, home, "promote", checkpoint.id, name, alias, limit=None)
        return ModelVersion(name, version, alias, checkpoint)

    def resolve(self, uri: str) -> str:
        """The id of the checkpoint that a `models:/` reference names."""
        self._vault.open()
        home = self._vault.known_mlflow_uri or self._refuse(f"look up {uri}")
        if self._is_unmade(home):
            raise NotFoundError(f"MLflow has no {uri}. `tensorkeep promote` registers a model.")
        return str(self._call(home, home, "resolve", uri, limit=None))

    def _ask(self, home: str, uri: str, ids: list[str]) -> dict[str, str] | None:
        if self._is_unmade(uri):
            return {}
        started = time.monotonic()
        if started < self._silent_until.get(uri, 0):
            return None
        try:
            return dict(self._call(home, uri, "registered", ids, limit=_ASK_SECONDS))
        except TensorkeepError as error:
            log.debug("MLflow did not say what is registered: %s", error)
            # A refused connection is found out at once, and so is tried each time. Silence is not.
            if time.monotonic() - started > _UNREACHABLE_SECONDS / 2:
                self._silent_until[uri] = time.monotonic() + _REST_SECONDS
            return None

    def _call(self, home: str, uri: str, name: str, *arguments: Any, limit: float | None) -> Any:
        """Call the worker about the MLflow at `uri`. With no `limit`, a user asked for this."""
        patience = _COMMAND_PATIENCE
        if limit is not None and sqlite_uris.sqlite_file(uri) is None:
            patience = _UNREACHABLE_SECONDS
        try:
            result = self._link.call(home, [name, uri, *arguments], patience, limit)
        except TimeoutError:
            raise UnavailableError(
                f"MLflow at {names.shown(uri)} did not answer in time."
            ) from None
        self._silent_until.pop(uri, None)
        return result

    def _is_unmade(self, uri: str) -> bool:
        path, folder = sqlite_uris.sqlite_file(uri), self._vault.folder
        return bool(path and folder and path == folder / MLFLOW_FILE and not path.exists())

    def _refuse(self, action: str) -> str:
        raise InvalidInputError(
            f"Cannot {action}: {self._vault.label} is not mirrored to MLflow, which holds model "
            "names. Leave out mlflow=False, or name one with `tensorkeep init --mlflow URI`."
        )

    def _finish_results(self) -> None:
        # One attempt: a catalog that has gone away must not hold up the exit.
        with self._vault.read() as tx:
            run_ids = outbox.waiting_runs(tx, "recorded")
        if run_ids and self._uri:
            self._call(self._uri, self._uri, "finish", *run_ids, limit=_CLOSE_SECONDS)


_woken: "weakref.WeakKeyDictionary[Mirror, int]" = weakref.WeakKeyDictionary()


@atexit.register
def _finish_at_exit() -> None:
    """An evaluation job records results and ends, with no run whose closing would send them."""
    for mirror, process in list(_woken.items()):
        try:
            if process == os.getpid():
                mirror._finish_results()
        except TensorkeepError as error:
            log.debug("Results were not sent to MLflow: %s", error)
