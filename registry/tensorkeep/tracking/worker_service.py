"""What the worker process does with MLflow: send the outbox, promote and answer questions."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from tensorkeep.catalog import checkpoints, outbox, runs, versions
from tensorkeep.catalog.runs import GoneError
from tensorkeep.errors import NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.repository import locks
from tensorkeep.repository.repository import Repository
from tensorkeep.tracking import names, run_tags, uris
from tensorkeep.tracking.known_mlflows import KnownMlflows
from tensorkeep.tracking.mlflow_client import usable_model
from tensorkeep.tracking.run_sender import RunSender
from tensorkeep.tracking.versions import Resolved

_RETRY_SECONDS = 0.1


class _DownError(UnavailableError):
    """The MLflow at `uri` is down, so other runs that go there need not be tried."""

    def __init__(self, uri: str, cause: Exception) -> None:
        super().__init__(names.failure(uri, cause))
        self.uri = uri


def _made_before(
    client: MlflowClient, name: str, once: str | None, source: str
) -> ModelVersion | None:
    """The version that an earlier try made. Its run may have been renamed since."""

    def meaning(uri: str | None) -> object:
        return (pointer := uris.pointer(uri or "")) and (pointer.id, pointer.key, pointer.model)

    found = client.search_model_versions(f"tags.`tensorkeep.once` = '{once}'") if once else []
    return next((v for v in found if v.name == name and meaning(v.source) == meaning(source)), None)


class WorkerService:
    """The calls that `WorkerClient.call` reaches. Each takes first the URI that it is about."""

    def __init__(self, registry: str, main_uri: str) -> None:
        self._repo, self._main_uri = Repository(registry), main_uri
        self._mlflows = KnownMlflows(self._repo, main_uri)
        self._client = self._mlflows.client
        self._run_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._promoting = threading.Lock()
        self._holds: set[str] = set()
        self._known_runs: dict[int, Run] = {}
        self._sent = 0
        self._notices: set[str] = set()

    def notices(self) -> list[str]:
        """Warnings for the user about the MLflows that runs were sent to."""
        return sorted(self._notices)

    def sweep(self) -> None:
        """Send the backlog of every run, in the background."""
        self._send(self._repo.query(outbox.waiting_runs), insist=False)

    def finish(self, _: str, *run_ids: int) -> None:
        self._send(run_ids)

    def sync(self, _: str) -> int:
        """End the lost runs, and send everything. Returns how many messages and points went."""
        before = self._sent
        with self._repo.database.gate() as tx:
            outbox.end_lost_runs(tx)
        self._client(self._main_uri)
        self._send(self._repo.query(outbox.waiting_runs))
        return self._sent - before

    def registered(self, _: str, checkpoint_ids: list[str]) -> dict[str, str]:
        return self._mlflows.registered(checkpoint_ids)

    def refresh(self, _: str) -> None:
        self._mlflows.refresh()

    def forget(self, _: str) -> list[str]:
        return self._mlflows.forget()

    def resolve(self, _: str, reference: str) -> Resolved:
        return self._mlflows.resolve(reference)

    def promote(
        self,
        uri: str,
        checkpoint_id: str,
        name: str,
        alias: str | None,
        once: str | None = None,
        key: str | None = None,
        builder: str | None = None,
    ) -> int:
        """Register a checkpoint as a version of a model. Returns the version's number.

        A version is used again if a call with the same arguments and the same `once` made it.
        """
        client = self._client(uri, self._mlflows.checked_registry(uri))
        with self._repo.change() as tx:
            outbox.mark_mirrored(tx, checkpoint_id)
            row = checkpoints.by_id(tx, checkpoint_id)
        if row is None:
            raise NotFoundError(f"The checkpoint {checkpoint_id} was removed meanwhile.")
        self._mlflows.note_registry(row.run_id, uri)
        # The logged model only adds the link to its run. A version works without one.
        if not self._model_id(checkpoint_id):
            with contextlib.suppress(TensorkeepError):
                self._send([row.run_id])
        model = usable_model(client, self._model_id(checkpoint_id))
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = uris.of_checkpoint(row.checkpoint, self._repo.location.url, key, builder)
        facts = {"ref": row.checkpoint.ref, "once": once, "key": key, "model": builder}
        tags = {f"tensorkeep.{fact}": names.value(text) for fact, text in facts.items() if text}
        with self._promoting:  # A repeat may come while the first call is still under way.
            made = _made_before(client, name, once, source) or client.create_model_version(
                name,
                source,
                run_id=model.source_run_id if model else None,
                model_id=model.model_id if model else None,
                tags=tags | run_tags.of_parents(row.checkpoint),
            )
        version = made.version
        with self._repo.change() as tx:
            now = checkpoints.by_id(tx, checkpoint_id) or row
            known = [*versions.remembered(now.registered), (name, str(version))]
            outbox.mark_mirrored(tx, checkpoint_id, registered=versions.reason(known))
        if alias:
            client.set_registered_model_alias(name, alias, version)
        aliases = (alias,) if alias else ()
        details = versions.Details(aliases, key, builder, made.creation_timestamp / 1000)
        self._repo.changed(lambda tx: versions.describe(tx, checkpoint_id, known[-1], details))
        return int(version)

    def release_locks(self) -> None:
        """Release the runs' locks before the process exits, so that no other has to wait."""
        for hold in list(self._holds):
            with contextlib.suppress(TensorkeepError):  # It will expire.
                locks.release(self._repo, hold)

    def _model_id(self, checkpoint_id: str) -> str | None:
        return self._repo.query(lambda tx: outbox.model_id(tx, checkpoint_id))

    def _send(self, run_ids: Iterable[int], *, insist: bool = True) -> None:
        """Send the runs in turn, a batch at a time. A failure stops one run, and is raised last.

        When nothing moves, it waits and tries again: the same runs if it is to `insist`, and
        otherwise whichever runs have a backlog by then.
        """
        waiting, failure = list(run_ids), None
        down: set[str] = set()
        while waiting:
            sent, unfinished = self._sent, []
            for run_id in waiting:
                try:
                    if down and self._destination(run_id) in down:
                        continue
                    if not self._send_batch(run_id):
                        unfinished.append(run_id)
                except TensorkeepError as error:
                    failure = failure or error
                    if isinstance(error, _DownError):
                        down.add(error.uri)
            waiting = unfinished
            if waiting and sent == self._sent:
                time.sleep(_RETRY_SECONDS if insist else 10 * _RETRY_SECONDS)
                if not insist:
                    waiting = [] if failure else self._repo.query(outbox.waiting_runs)
        if failure:
            raise failure

    def _destination(self, run_id: int) -> str:
        return self._repo.query(lambda tx: outbox.destination(tx, run_id)) or self._main_uri

    def _send_batch(self, run_id: int) -> bool:
        """True if the run is up to date; False if there is more, or another process sends it."""
        with self._run_locks[run_id], locks.locked(self._repo, f"mlflow-{run_id}") as hold:
            if hold is None:
                return False
            self._holds.add(hold)
            try:
                return self._send_locked(run_id)
            finally:
                self._holds.discard(hold)

    def _send_locked(self, run_id: int) -> bool:
        if known := self._known_runs.pop(run_id, None):
            with contextlib.suppress(TensorkeepError):  # Someone may have deleted it in MLflow.
                return self._send_with(run_id, known)
        return self._send_with(run_id, None)

    def _send_with(self, run_id: int, known: Run | None) -> bool:
        try:
            sender = RunSender(self._repo, self._client, self._main_uri, run_id, known)
        except GoneError:
            with self._naming_failures(partial(self._destination, run_id)):
                self._sent += run_tags.send_farewell(
                    self._repo, self._client, self._main_uri, run_id
                )
            return True
        try:
            with self._naming_failures(lambda: sender.uri):
                done = sender.send()
                self._mlflows.note_registry(run_id, sender.uri)
            if reusable := sender.reusable:
                self._known_runs[run_id] = reusable
            return done and self._repo.query(lambda tx: runs.exists(tx, run_id))
        finally:
            self._sent += sender.sent
            self._notices |= {sender.notice} if sender.notice else set()

    @contextlib.contextmanager
    def _naming_failures(self, uri: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except TensorkeepError:
            raise
        except Exception as error:
            if not self._is_up(uri()):
                raise _DownError(uri(), error) from None
            raise UnavailableError(names.failure(uri(), error)) from None

    def _is_up(self, uri: str) -> bool:
        try:
            self._client(uri).search_experiments(max_results=1)
        except Exception:
            return False
        return True
