"""Every MLflow that may know of a registry's checkpoints, and what they say together.

These are the main MLflow, which the registry mirrors to; those of runs that callers had active; and
Model Registries that are separate from their tracking server.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse

from mlflow import MlflowClient
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from tensorkeep.catalog import outbox, versions
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.outbox import MlflowCheckpoint, MlflowRun
from tensorkeep.catalog.versions import Details
from tensorkeep.errors import ConflictError, TensorkeepError, UnavailableError
from tensorkeep.repository.repository import Repository
from tensorkeep.tracking import databricks, names, registration, sqlite_uris
from tensorkeep.tracking.mirror_settings import embedded_file
from tensorkeep.tracking.mlflow_client import Refusal, connect, or_refusal
from tensorkeep.tracking.probe import probe
from tensorkeep.tracking.registration import Registration
from tensorkeep.tracking.sqlite_uris import missing_file
from tensorkeep.tracking.versions import NoModelError, Resolved, VersionIndex


class KnownMlflows:
    """Keeps a client for each MLflow, and asks all that matter about a checkpoint."""

    def __init__(self, repo: Repository, main_uri: str) -> None:
        self._repo, self._main_uri = repo, main_uri
        self._embedded = embedded_file(repo)
        self._env_registry = sqlite_uris.model_registry()
        self._clients: dict[tuple[str, str], MlflowClient] = {}
        self._indexes: dict[tuple[str, str], VersionIndex] = {}
        self._connecting: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def client(self, uri: str, registry: str | None = None) -> MlflowClient:
        """A client for a tracking URI, and optionally for a separate Model Registry.

        A missing SQLite database is made only if nothing was ever sent to it. An empty replacement
        for a lost one would take messages that the real one never gets, once it is back.
        """
        key = uri, registry or uri
        with self._connecting[uri]:
            for each in filter(missing_file, key):
                self._check_unused(each)
                self._clients.pop(key, None)
            if key not in self._clients:
                self._clients[key] = connect(uri, self._embedded, registry)
            return self._clients[key]

    def _separate_registry(self, uri: str) -> str | None:
        """$MLFLOW_REGISTRY_URI, unless it names that very MLflow or that is the embedded one."""
        return None if self._is_embedded(uri) or self._env_registry == uri else self._env_registry

    def checked_registry(self, uri: str) -> str | None:
        """The separate Model Registry, if any. Raises if it is down: MLflow would blame `uri`."""
        if registry := self._separate_registry(uri):
            probe(registry)
        return registry

    def note_registry(self, run_id: int, uri: str) -> None:
        """Record this process's Model Registry on the run, so that every process asks there."""
        registry = self._usable_registry(uri)
        if not registry:
            return
        if registry not in self._repo.query(lambda tx: outbox.mlflow_run(tx, run_id)).registries:
            self._repo.changed(lambda tx: outbox.add_registry(tx, run_id, registry))

    def registered(self, checkpoint_ids: Collection[str]) -> dict[str, str]:
        """By id, why each of these checkpoints that is or may be registered must stay."""
        found = {}
        for checkpoint_id, noted, status, absent in self._assess(checkpoint_ids):
            if status.versions:
                self.note_registry(noted.run_id, noted.run.uri or self._main_uri)
            if answer := status.answer(absent):
                found[checkpoint_id] = answer
        return found

    def refresh(self) -> None:
        """Bring up to date what the catalog says of model versions.

        Where MLflow cannot tell, that stays as it is, with its date. A failure is raised last.
        """
        main, failures = self._main_uri, []
        ids = self._repo.query(versions.registered_ids)
        runs = self._repo.query(outbox.mlflow_runs).values()
        if missing_file(main):
            self._check_unused(main)
        trackers = {main, *(uri for run in runs for uri in (run.uri, *run.earlier) if uri)}
        apart = {self._usable_registry(main), *(uri for run in runs for uri in run.registries)}
        pairs = [(uri, None) for uri in trackers] + [(main, uri) for uri in filter(None, apart)]
        for uri, registry in pairs:
            try:
                with _naming_failures(registry or uri):
                    if not (missing_file(uri) or missing_file(registry or uri)):
                        ids |= self._index(uri, registry).checkpoint_ids()
            except TensorkeepError as error:
                failures.append(error)
        groups = defaultdict(list)
        for each, noted in self._repo.query(lambda tx: outbox.mlflow_checkpoints(tx, ids)).items():
            if noted.mirrored:
                groups[noted.run.elsewhere].append(each)
        for group in groups.values():
            try:
                self._confirm(group)
            except TensorkeepError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _confirm(self, checkpoint_ids: list[str]) -> None:
        sure = {}
        for each, noted, status, absent in self._assess(checkpoint_ids):
            if status.versions:
                self.note_registry(noted.run_id, noted.run.uri or self._main_uri)
            if status.versions or not status.answer(absent):
                hidden = {key: Details() for key in status.hidden}
                sure[each] = noted.mirrored, status.versions | hidden

        def change(tx: Tx) -> None:
            for each, noted in outbox.mlflow_checkpoints(tx, sure).items():
                mirrored, found = sure[each]
                if noted.mirrored == mirrored:  # Else it may have been promoted since the answer.
                    versions.confirm(tx, each, found)

        self._repo.changed(change)

    def _resolve_in(self, registry: str | None, reference: str) -> Resolved:
        main = self._main_uri
        if missing := next(filter(missing_file, (main, registry or main)), None):
            self._check_unused(missing)
            raise NoModelError(
                f"MLflow has no {reference}. `tensorkeep promote` registers a model."
            )
        return self._index(main, registry).resolve(
            reference, lambda model: self._repo.query(lambda tx: outbox.owner_of_model(tx, model))
        )

    def resolve(self, reference: str) -> Resolved:
        """What a `models:/` reference names."""
        try:
            return self._resolve_in(self.checked_registry(self._main_uri), reference)
        except NoModelError:
            found = set()
            runs = [] if self._env_registry else self._repo.query(outbox.mlflow_runs).values()
            for registry in {each for run in runs for each in run.registries}:
                with suppress(NoModelError), _naming_failures(registry):
                    found.add(self._resolve_in(registry, reference))
            if not found:
                raise
        if len(found) > 1:
            raise ConflictError(
                f"Several Model Registries have {reference}. Choose one with $MLFLOW_REGISTRY_URI."
            )
        return found.pop()

    def forget(self) -> list[str]:
        """Drop from the catalog the MLflows, logged models and versions that are gone.

        What is only hidden from this account stays. Returns the names of the MLflows and versions
        that were given up.
        """
        runs = self._repo.query(outbox.mlflow_runs)
        others = {uri for run in runs.values() for uri in run.elsewhere}
        gone = {uri for uri in others if self._is_gone(uri)}
        main_is_lost = bool(missing_file(self._main_uri))
        with self._repo.change() as tx:
            for run_id, run in outbox.mlflow_runs(tx).items():
                kept = MlflowRun() if run.uri in gone or (main_is_lost and not run.uri) else run
                kept = kept._replace(
                    earlier=tuple(each for each in run.earlier if each not in gone),
                    registries=tuple(each for each in run.registries if each not in gone),
                )
                if kept != run:
                    outbox.set_mlflow_run(tx, run_id, kept)
        self.client(self._main_uri)
        given_up = sorted(names.shown(uri, uri) for uri in gone)
        mirrored = self._repo.query(outbox.mirrored_ids)
        for checkpoint_id, noted, status, absent in self._assess(mirrored):
            if not absent:
                self._forget_row(checkpoint_id, noted, status)
                self._forget_on_model(noted, status)
                given_up += map("/".join, status.lost)
        return given_up

    def _forget_row(
        self, checkpoint_id: str, noted: MlflowCheckpoint, status: Registration
    ) -> None:
        """Drop the checkpoint's lost versions and logged model, unless its row has changed."""
        model_id, reason = noted.model_id, versions.reason([*status.versions, *status.hidden])
        if status.model is Refusal.MISSING or (model_id and self._is_deleted(noted, model_id)):
            model_id = None
        if (model_id, reason) != (noted.model_id, noted.registered):
            with self._repo.change() as tx:
                if outbox.mlflow_checkpoints(tx, [checkpoint_id]).get(checkpoint_id) == noted:
                    outbox.mark_mirrored(
                        tx, checkpoint_id, mlflow_model_id=model_id, registered=reason
                    )

    def _is_deleted(self, noted: MlflowCheckpoint, model_id: str) -> bool:
        """Whether each MLflow says so. A server with accounts tells only its administrators."""
        trackers = {noted.run.uri or self._main_uri, *noted.run.earlier}
        answers = (or_refusal(self.client(uri).get_logged_model, model_id) for uri in trackers)
        return all(answer is Refusal.MISSING for answer in answers)

    def _forget_on_model(self, noted: MlflowCheckpoint, status: Registration) -> None:
        """Take deleted versions off the logged model's tag: to most accounts they look hidden."""
        listed = registration.recorded(status.model) if isinstance(status.model, Mapping) else []
        left = [key for key in listed if key in (*status.versions, *status.hidden)]
        if left != listed and noted.model_id:
            text = json.dumps([{"name": name, "version": int(number)} for name, number in left])
            client = self.client(noted.run.uri or self._main_uri)
            or_refusal(client.set_logged_model_tags, noted.model_id, {MLFLOW_MODEL_VERSIONS: text})

    def _assess(
        self, checkpoint_ids: Collection[str]
    ) -> Iterator[tuple[str, MlflowCheckpoint, Registration, str | None]]:
        """Each checkpoint's id, notes and registration, and which database is missing, if any."""
        groups: defaultdict[MlflowRun, dict[str, MlflowCheckpoint]] = defaultdict(dict)
        every = self._repo.query(lambda tx: outbox.mlflow_checkpoints(tx, checkpoint_ids))
        for each, noted in every.items():
            # Runs that have used the same MLflows are asked about together.
            groups[noted.run._replace(id=None, borrowed=False, running=False)][each] = noted
        for run, notes in groups.items():
            tracker = run.uri or self._main_uri
            missing = next(filter(None, map(missing_file, [tracker, *sorted(run.elsewhere)])), None)
            found = dict.fromkeys(notes, Registration(None, {}, [], []))
            if not missing:
                # The main MLflow's database does not exist until something is sent there.
                trackers = [*filterfalse(missing_file, {self._main_uri, tracker, *run.earlier})]
                apart = {*run.registries, *filter(None, [self._usable_registry(tracker)])}
                pairs = [(each, None) for each in trackers] + [(tracker, each) for each in apart]
                with _naming_failures(*sorted({*trackers, *apart})):
                    found = registration.assess(
                        notes,
                        [self.client(each) for each in trackers],
                        [self._index(*pair) for pair in pairs],
                        callers=[self._index(u, None) for u in trackers if u != self._main_uri],
                        embedded=all(map(self._is_embedded, trackers)),
                    )
            absent = f"{missing} is missing" if missing else None
            yield from ((each, noted, found[each], absent) for each, noted in notes.items())

    def _usable_registry(self, uri: str) -> str | None:
        """The separate Model Registry, if it can hold a version of a checkpoint."""
        registry = self._separate_registry(uri) or self._separate_registry(self._main_uri)
        unusable = not registry or databricks.is_named(registry) or missing_file(registry)
        return None if unusable else registry

    def _index(self, uri: str, registry: str | None) -> VersionIndex:
        fresh = VersionIndex(self.client(uri, registry))
        return self._indexes.setdefault((uri, registry or uri), fresh)

    def _is_embedded(self, uri: str) -> bool:
        return self._embedded is not None and sqlite_uris.sqlite_file(uri) == self._embedded

    def _check_unused(self, uri: str) -> None:
        """For a missing SQLite database: raise UnavailableError if any run was sent there."""
        for run in self._repo.query(outbox.mlflow_runs).values():
            if uri in run.elsewhere or (uri == self._main_uri and run.id and not run.uri):
                raise UnavailableError(
                    f"MLflow's database {sqlite_uris.sqlite_file(uri)} is missing. Put it back; "
                    f"{registration.IF_GONE}."
                )

    def _is_gone(self, uri: str) -> bool:
        if missing_file(uri) or databricks.is_named(uri):
            return True
        try:
            probe(uri)
        except UnavailableError:
            return True
        return False


@contextmanager
def _naming_failures(*uris: str) -> Iterator[None]:
    """Name in an error the MLflow that is down, or else those that it may have come from."""
    try:
        yield
    except TensorkeepError:
        raise
    except Exception as error:
        for uri in uris:
            probe(uri)
        message = names.failure(" or ".join(uris), error)
        raise UnavailableError(names.shown(message, *uris)) from None
