"""The MLflow mirror as the rest of tensorkeep sees it. MLflow itself runs in a worker process."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any, Literal

from tensorkeep.catalog import outbox
from tensorkeep.errors import InvalidInputError, TensorkeepError, UnavailableError
from tensorkeep.installed import FULL, version_of
from tensorkeep.maintenance.protection import NO_ANSWER, no_answer, no_answer_cause
from tensorkeep.records import Checkpoint, ModelVersion, SyncReport
from tensorkeep.repository.repository import Repository
from tensorkeep.tracking import databricks, exit_flush, names, sqlite_uris, worker_client
from tensorkeep.tracking.mirror_settings import MirrorSettings

log = logging.getLogger("tensorkeep")

_CLOSE_SECONDS = 29.0
_UNREACHABLE_SECONDS = 4.5
_ASK_SECONDS = 60.0
_COMMAND_PATIENCE = 30.0
_ASK_AGAIN_SECONDS = 30.0
_WARN_AGAIN_SECONDS = 3600.0
_SWITCHED_OFF = no_answer(
    "it was when the mirror was switched off; `tensorkeep sync --forget` ends that"
)
_OLDEST_MLFLOW = (3, 11)


def _lacks_mlflow() -> bool:
    """Whether the worker cannot run here. Messages then wait for an install where it can."""
    found = version_of("mlflow") or "0.0"
    return tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_MLFLOW


class Mirror:
    """Wakes the worker to send the outbox, and puts questions to MLflow through it."""

    def __init__(self, repo: Repository, mlflow: str | Literal[False] | None) -> None:
        self._repo = repo
        self.settings = MirrorSettings(repo, mlflow)
        self._uri: str | None = None
        self._ask_again_at: dict[frozenset[str], float] = {}
        """After a timeout, by the other MLflows that the question involved."""
        self._warn_again_at: dict[str, float] = {}

    @property
    def _client(self) -> worker_client.WorkerClient:
        # The worker process lives only while some mirror holds a reference to its client.
        self._held = worker_client.shared(self._repo.location.url)
        return self._held

    def wake(self, run_ids: Collection[int] = ()) -> None:
        """Have the worker send what waits. Only the first call reads the catalog, for the URI.

        The messages of `run_ids` are sent even if this process drops the registry, or ends, right
        away.
        """
        if _lacks_mlflow():
            return
        try:
            self._uri = self._uri or self.settings.uri
            if self._uri:
                exit_flush.of(self._repo.location.url).add(run_ids, self._flush)
                self._client.wake(self._uri)
        except (OSError, TensorkeepError) as error:
            log.debug("The MLflow mirror was not woken: %s", error)

    def finish(self, run_id: int) -> None:
        """Give MLflow a short while to take the run's backlog."""
        exit_flush.of(self._repo.location.url).drop(run_id)
        try:
            if not (main_uri := self.settings.uri):
                return
            uri = self._repo.query(lambda tx: outbox.destination(tx, run_id))
            if not _lacks_mlflow():
                self._call(main_uri, "finish", run_id, limit=_CLOSE_SECONDS, about=uri)
            elif sqlite_uris.sqlite_file(uri or main_uri) is None:
                self._warn(
                    "This run reaches MLflow at the next `tensorkeep sync` by a full install."
                )
        except TensorkeepError as error:
            log.warning("%s Nothing is lost: `tensorkeep sync` sends what is left.", error)

    def sync(self, *, forget: bool = False) -> SyncReport:
        """Send the backlog, and `refresh`. With `forget`, first release what MLflow has lost."""
        main_uri = self.settings.uri
        if main_uri is None:
            if forget and self.settings.known_uri is None:
                self._repo.changed(outbox.forget_versions)
            return SyncReport(0, 0)
        if forget and (given_up := self._call(main_uri, "forget")):
            log.warning(
                "Gave up %s. Policies now apply to the checkpoints that stayed for that: "
                "`tensorkeep pin` those that you need.",
                ", ".join(given_up),
            )
        sent = self._call(main_uri, "sync")
        try:
            self.refresh()
        except TensorkeepError as error:
            self._warn(f"{error} What is listed as registered may be out of date.")
        return SyncReport(sent, self.backlog())

    def refresh(self) -> None:
        """Have the catalog note which versions MLflow has now, and their aliases."""
        self._repo.open()
        self._call(self.settings.known_uri or self._refuse("ask for model versions"), "refresh")

    def backlog(self) -> int:
        return self._repo.query(outbox.size) if self.settings.uri else 0

    def registered(self, checkpoint_ids: Collection[str]) -> dict[str, str] | None:
        """The `Ask` of maintenance: why each checkpoint that is or may be registered must stay."""
        main_uri = self.settings.known_uri
        notes = self._repo.query(lambda tx: outbox.mlflow_checkpoints(tx, checkpoint_ids))
        if main_uri is None:
            return {each: _SWITCHED_OFF for each, noted in notes.items() if noted.registered}
        # Ask group by group, so that an MLflow that is down holds back only what it may know of.
        groups = defaultdict(list)
        for each, noted in notes.items():
            groups[noted.run.elsewhere].append(each)
        found: dict[str, str] = {}
        answered = not groups
        for others, ids in groups.items():
            answer = self._ask(main_uri, others, ids)
            answered |= answer is not None
            found |= dict.fromkeys(ids, NO_ANSWER) if answer is None else answer
        for cause in filter(None, map(no_answer_cause, found.values())):
            self._warn(f"Checkpoints that may be registered in MLflow are kept: {cause}.")
        return found if answered else None

    def promote(
        self,
        checkpoint: Checkpoint,
        name: str,
        alias: str | None,
        once: str | None,
        key: str | None,
        model: str | None,
    ) -> ModelVersion:
        names.check_promotion(name, alias)
        main_uri = self.settings.uri or self._refuse("promote a checkpoint")
        version = self._call(main_uri, "promote", checkpoint.id, name, alias, once, key, model)
        return ModelVersion(name, version, alias, checkpoint, key, model)

    def resolve(self, uri: str) -> tuple[str, str | None]:
        """The id of the checkpoint that a `models:/` reference names, and the version's key."""
        self._repo.open()
        main_uri = self.settings.known_uri or self._refuse(f"look up {uri}")
        checkpoint_id, key = self._call(main_uri, "resolve", uri)
        return checkpoint_id, key

    def _ask(self, main_uri: str, others: frozenset[str], ids: list[str]) -> dict[str, str] | None:
        started = time.monotonic()
        if started < self._ask_again_at.get(others, 0):
            return None
        try:
            return dict(self._call(main_uri, "registered", ids, limit=_ASK_SECONDS))
        except TensorkeepError as error:
            self._warn(f"{error} Checkpoints that it knows of are kept until it answers.")
            # A timeout is slow to find, unlike a refused connection, so wait before trying again.
            if time.monotonic() - started > _UNREACHABLE_SECONDS / 2:
                self._ask_again_at[others] = time.monotonic() + _ASK_AGAIN_SECONDS
            return None

    def _call(
        self, main: str, name: str, *args: Any, limit: float | None = None, about: str | None = None
    ) -> Any:
        """Call the worker `about` an MLflow, by default the main one.

        Calls that a user asked for have no `limit`, and are more patient.
        """
        databricks.refuse(main, "The registry's tracking URI")
        if _lacks_mlflow():
            oldest = ".".join(map(str, _OLDEST_MLFLOW))
            raise UnavailableError(
                f"Talking to MLflow needs mlflow {oldest} or later, which is not installed. {FULL}"
            )
        uri, patience = about or main, _COMMAND_PATIENCE
        if limit is not None and sqlite_uris.sqlite_file(uri) is None:
            patience = _UNREACHABLE_SECONDS
        try:
            result, notices = self._client.call(main, [name, uri, *args], patience, limit)
        except TimeoutError:
            raise UnavailableError(
                f"MLflow at {names.shown(uri)} did not answer in time."
            ) from None
        if limit is None:
            self._ask_again_at.clear()
        for notice in notices:
            self._warn(notice)
        return result

    def _warn(self, warning: str) -> None:
        """Log a warning, but at most once an hour: a long training would repeat it at each save."""
        if time.monotonic() >= self._warn_again_at.get(warning, 0):
            self._warn_again_at[warning] = time.monotonic() + _WARN_AGAIN_SECONDS
            log.warning("%s", warning)

    def _refuse(self, action: str) -> str:
        raise InvalidInputError(
            f"Cannot {action}: {self._repo.location.label} is not mirrored to MLflow, which holds "
            "model names. Leave out mlflow=False, or name one with `tensorkeep init --mlflow URI`."
        )

    def _flush(self, run_ids: Collection[int]) -> None:
        """Send what these runs still have in the outbox, for `exit_flush`."""
        try:
            # One attempt: a catalog that has gone away must not hold up the exit.
            with self._repo.read() as tx:
                waiting = [each for each in run_ids if outbox.next_messages(tx, each, 1)]
        except TensorkeepError as error:
            log.debug("What is left was not sent to MLflow: %s", error)
            return
        try:
            if waiting and self._uri:
                self._call(self._uri, "finish", *waiting, limit=_CLOSE_SECONDS)
        except TensorkeepError as error:
            log.warning("%s Nothing is lost: `tensorkeep sync` sends what is left.", error)
