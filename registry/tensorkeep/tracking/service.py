"""What the worker does. Each public call takes the URI of the MLflow that it is about."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tensorkeep.catalog import checkpoints, outbox
from tensorkeep.errors import NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.tracking import names, uris, versions
from tensorkeep.tracking.connection import connect, if_exists
from tensorkeep.tracking.delivery import Delivery
from tensorkeep.vault import holding
from tensorkeep.vault.vault import MLFLOW_FILE, Vault

_RETRY_SECONDS = 0.1


class _DownError(UnavailableError):
    def __init__(self, uri: str, cause: Exception) -> None:
        super().__init__(names.failure(uri, cause))
        self.uri = uri


class Service:
    def __init__(self, registry: str, home: str) -> None:
        self._vault, self._home = Vault(registry), home
        self._embedded = self._vault.folder / MLFLOW_FILE if self._vault.folder else None
        self._clients: dict[str, MlflowClient] = {}
        self._versions: dict[str, versions.Versions] = {}
        self._connecting: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._holds: set[str] = set()
        self._sent = 0

    def sweep(self) -> None:
        """Send what waits, but for the runs that another process is sending."""
        self._deliver(self._vault.query(outbox.waiting_runs), insist=False)

    def finish(self, _: str, *run_ids: int) -> None:
        self._deliver(run_ids)

    def sync(self, _: str) -> int:
        before = self._sent
        with self._vault.database.gate() as tx:
            outbox.end_lost_runs(tx)
        self._client(self._home)
        self._deliver(self._vault.query(outbox.waiting_runs))
        return self._sent - before

    def registered(self, uri: str, checkpoint_ids: list[str]) -> dict[str, str]:
        models = self._vault.query(lambda tx: outbox.model_ids(tx, checkpoint_ids))
        return self._registry(uri).registered(checkpoint_ids, models)

    def resolve(self, uri: str, reference: str) -> str:
        return self._registry(uri).resolve(
            reference, lambda model: self._vault.query(lambda tx: outbox.owner_of_model(tx, model))
        )

    def promote(self, uri: str, checkpoint_id: str, name: str, alias: str | None) -> int:
        client = self._client(uri)
        with self._vault.change() as tx:
            outbox.expose(tx, checkpoint_id)
            row = checkpoints.by_id(tx, checkpoint_id)
        if row is None:
            raise NotFoundError(f"The checkpoint {checkpoint_id} was removed meanwhile.")
        # The logged model only adds the link to its run. A version works without one.
        if not self._model_id(checkpoint_id):
            with contextlib.suppress(TensorkeepError):
                self._deliver([row.run_id])
        model_id = self._model_id(checkpoint_id)
        model = if_exists(client.get_logged_model, model_id) if model_id else None
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(
            name,
            uris.of_checkpoint(row.checkpoint, self._vault.url),
            run_id=model.source_run_id if model else None,
            model_id=model.model_id if model else None,
            tags={"tensorkeep.ref": row.checkpoint.ref},
        ).version
        with self._vault.change() as tx:
            outbox.expose(tx, checkpoint_id, registered=versions.reason(name, version))
        if alias:
            client.set_registered_model_alias(name, alias, version)
        return int(version)

    def release_locks(self) -> None:
        for hold in list(self._holds):
            holding.release(self._vault, hold)

    def _model_id(self, checkpoint_id: str) -> str | None:
        return self._vault.query(lambda tx: outbox.model_ids(tx, [checkpoint_id])).get(
            checkpoint_id
        )

    def _client(self, uri: str) -> MlflowClient:
        with self._connecting[uri]:
            if uri not in self._clients:
                self._clients[uri] = connect(uri, self._embedded)
            return self._clients[uri]

    def _registry(self, uri: str) -> versions.Versions:
        return self._versions.setdefault(uri, versions.Versions(self._client(uri)))

    def _deliver(self, run_ids: Iterable[int], *, insist: bool = True) -> None:
        """Take the runs in turns. One that fails does not stop the others, and is raised last."""
        waiting, failure = list(run_ids), None
        down: set[str] = set()
        while waiting:
            sent, unfinished = self._sent, []
            for run_id in waiting:
                try:
                    if not (down and self._destination(run_id) in down) and not self._round(run_id):
                        unfinished.append(run_id)
                except TensorkeepError as error:
                    failure = failure or error
                    if isinstance(error, _DownError):
                        down.add(error.uri)
            waiting = unfinished
            if waiting and sent == self._sent:
                time.sleep(_RETRY_SECONDS if insist else 10 * _RETRY_SECONDS)
                if not insist:
                    waiting = [] if failure else self._vault.query(outbox.waiting_runs)
        if failure:
            raise failure

    def _destination(self, run_id: int) -> str:
        return self._vault.query(lambda tx: outbox.destination(tx, run_id)) or self._home

    def _round(self, run_id: int) -> bool:
        """True if the run is up to date; False if there is more, or another process is at it."""
        with self._turn(run_id) as won:
            if not won:
                return False
            delivery = Delivery(self._vault, self._client, self._home, run_id)
            try:
                return delivery.send()
            except TensorkeepError:
                raise
            except Exception as error:
                if not self._is_up(delivery.uri):
                    raise _DownError(delivery.uri, error) from None
                raise UnavailableError(names.failure(delivery.uri, error)) from None
            finally:
                self._sent += delivery.sent

    @contextlib.contextmanager
    def _turn(self, run_id: int) -> Iterator[bool]:
        with self._turns[run_id], holding.locked(self._vault, f"mlflow-{run_id}") as hold:
            if hold is None:
                yield False
                return
            self._holds.add(hold)
            try:
                yield True
            finally:
                self._holds.discard(hold)

    def _is_up(self, uri: str) -> bool:
        try:
            self._client(uri).search_experiments(max_results=1)
        except Exception:
            return False
        return True
