"""Sending one run's backlog to MLflow. A step that is repeated after a crash adds nothing."""

import math
from collections.abc import Callable, Mapping

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from tensorkeep import configs
from tensorkeep.catalog import checkpoints, outbox, run_records, runs, schema
from tensorkeep.catalog.outbox import Message, MlflowRun
from tensorkeep.metrics.chunks import POINT
from tensorkeep.records import Checkpoint
from tensorkeep.repository.repository import Repository
from tensorkeep.tracking import databricks, names, run_tags, uris
from tensorkeep.tracking.experiments import experiment_id
from tensorkeep.tracking.mlflow_client import (
    if_exists,
    lacks_endpoint,
    log_metrics,
    or_refusal,
    usable_model,
)

_MAX_MESSAGES = 20
_MAX_POINTS = 4000
_MANY_OUTPUTS = 50
_FLUSH_SECONDS = 10
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "lost": "KILLED"}
_NOT_LISTED = "Not listed here: that takes the logged models of MLflow 3. See `tensorkeep ls`."


class RunSender:
    """Sends one batch of a run's messages and points. Its caller holds the run's lock."""

    def __init__(
        self,
        repo: Repository,
        connect: Callable[[str], MlflowClient],
        main_uri: str,
        run_id: int,
        known: Run | None = None,
    ) -> None:
        """`known` is an earlier batch's `reusable`. If it has been deleted since, `send` fails."""
        self._repo, self._connect, self._main_uri = repo, connect, main_uri
        self._known = known
        with repo.read() as tx:
            self._run, self._noted = runs.by_id(tx, run_id), outbox.mlflow_run(tx, run_id)
            self._messages = outbox.next_messages(tx, run_id, _MAX_MESSAGES)
            self._registry_id = schema.header(tx).id
        self.uri = self._noted.uri or main_uri
        """The MLflow that it is sending to, which a "started" message may change."""
        self.sent = 0
        self.notice: str | None = None
        self._remote: Run | None = None

    @property
    def _client(self) -> MlflowClient:
        return self._connect(self.uri)

    @property
    def reusable(self) -> Run | None:
        """The run in MLflow, if it is slow to fetch: that lists every model it ever logged."""
        slow = self._remote and len(_outputs(self._remote)) >= _MANY_OUTPUTS
        return self._remote if slow and self._run.status == "running" else None

    def send(self) -> bool:
        """Returns whether all has been sent that the run had when this object was made."""
        if not self._messages or self._messages[0].kind != "started":
            self._attach()
        for message in self._messages:
            if message.kind in ("ended", "removed") and not self._send_points():
                return False
            if not self._send_message(message):
                self._send_points()
                return False
            with self._repo.database.write() as tx:
                outbox.drop(tx, message)
            self.sent += 1
        return self._send_points() and len(self._messages) < _MAX_MESSAGES

    def _send_message(self, message: Message) -> bool:
        """Returns False if the message has to wait."""
        payload = message.payload
        if message.kind == "started":
            self._start(message)
        elif message.kind == "freed":
            self._delete_model(payload["model_id"])
        elif message.kind in ("removed", "undeleted"):
            removed = message.kind == "removed"
            self._remote = run_tags.set_removed(self._client, self._noted, removed=removed)
        elif self._remote is None:
            pass  # Someone deleted the run in MLflow, which then takes nothing more for it.
        elif message.kind == "checkpoint":
            return self._add_model(self._remote, message)
        elif message.kind == "described":
            self._annotate(self._remote)
        elif message.kind == "recorded":
            times = dict.fromkeys(payload["metrics"], message.time)
            model_id = self._repo.query(lambda tx: outbox.model_id(tx, message.checkpoint_id or ""))
            model_id = model_id if usable_model(self._client, model_id) else None
            self._log_results(self._remote, model_id, payload["step"], payload["metrics"], times)
        elif not self._noted.borrowed:
            ended = _milliseconds(payload.get("at", message.time))
            self._client.set_terminated(self._remote.info.run_id, _STATUS[payload["status"]], ended)
            self._store(self._noted._replace(running=False))
        return True

    # The run

    def _attach(self) -> None:
        """Find the run in MLflow, or create it if MLflow has none."""
        same = self._known and self._known.info.run_id == self._noted.id
        remote = self._known if same else self._fetch()
        if remote is None:
            remote = self._find_or_create_run(self._run.updated)
            self._describe(remote, None, fresh=True)
            running = self._run.status == "running"
            if not running:
                self._client.set_terminated(remote.info.run_id, _STATUS[self._run.status])
            self._store(self._noted._replace(id=remote.info.run_id, running=running))
        self._remote = remote if remote.info.lifecycle_stage == "active" else None

    def _fetch(self) -> Run | None:
        return if_exists(self._client.get_run, self._noted.id) if self._noted.id else None

    def _start(self, message: Message) -> None:
        """Begin an attempt: in the caller's active MLflow run if it had one, else in our own."""
        before = self._noted.id
        if (active := message.payload["active"]) and not databricks.is_named(active[0]):
            self._switch_to(None if active[0] == self._main_uri else active[0], active[1])
        remote = self._fetch()
        if remote is None or remote.info.lifecycle_stage != "active":
            remote = self._find_or_create_run(message.payload.get("at", message.time))
        if not self._noted.borrowed and remote.info.status != "RUNNING":
            self._client.update_run(remote.info.run_id, "RUNNING")
        self._describe(remote, message.payload["attempt"], fresh=remote.info.run_id != before)
        self._store(self._noted._replace(id=remote.info.run_id, running=not self._noted.borrowed))
        self._remote = remote

    def _switch_to(self, uri: str | None, borrowed: str | None) -> None:
        """Send to `uri` from here on (None for the main MLflow), and remember the former one."""
        earlier = {*self._noted.earlier, self._noted.uri} - {uri}
        self._noted = MlflowRun(borrowed, bool(borrowed), uri, tuple(sorted(filter(None, earlier))))
        self.uri = uri or self._main_uri

    def _find_or_create_run(self, started: float) -> Run:
        self._switch_to(None, None)
        experiment = experiment_id(self._client, self._run.project)
        with self._repo.read() as tx:
            projects = outbox.former_projects(tx, self._run.id) - {self._run.project}
        # MLflow cannot move a run, so it lies in the experiment of the project where it began.
        former = filter(None, map(self._client.get_experiment_by_name, projects))
        experiments = [experiment, *(each.experiment_id for each in former)]
        for found in run_tags.candidates(self._client, experiments, self._registry_id, self._run):
            run_id, key = found.info.run_id, found.data.tags.get(uris.RUN_ID_TAG)
            # MLflow may not have heard yet that an earlier run of this name was renamed or freed.
            with self._repo.read() as tx:
                if outbox.is_anothers(tx, run_id, key, self._run.id):
                    continue
            # A deleted run takes nothing. If it is still in the trash, a later message says so.
            if remote := run_tags.set_removed(self._client, MlflowRun(run_id), removed=False):
                return remote
        tags = run_tags.identity(self._registry_id, self._run)
        return self._client.create_run(experiment, _milliseconds(started), tags, self._run.name)

    def _describe(self, remote: Run, attempt: int | None, *, fresh: bool) -> None:
        """Log an attempt's environment and config. `fresh` says that the MLflow run has none."""
        run_id = remote.info.run_id
        start = self._repo.query(lambda tx: outbox.start(tx, self._run.id, attempt))
        facts = configs.flatten_config({"ref": self._run.target, **start.environment})
        tags = {f"tensorkeep.{name}": fact for name, fact in facts.items() if fact}
        if (commit := facts.get("git_commit")) and not self._noted.borrowed:
            tags["mlflow.source.git.commit"] = commit
        if start.config and (fresh or repr(start.config) != repr(start.previous_config)):
            file = "config.yaml" if fresh else f"config-{start.number}.yaml"
            path = f"tensorkeep/{file}" if self._noted.borrowed else file
            try:
                self._client.log_text(run_id, configs.to_yaml(configs.redacted(start.config)), path)
            except Exception as error:
                # Files may go to a bucket that this host cannot write to. That must not hold up
                # the rest; if it is MLflow that is down, the next call fails too.
                tags["tensorkeep.warning"] = f"No {path}. {names.failure(self.uri, error)}"
        params = names.params(start.config, start.number, remote.data.params)
        self._client.log_batch(
            run_id,
            params=[Param(key, text) for key, text in params.items()],
            tags=[RunTag(names.key(name), names.value(fact)) for name, fact in tags.items()],
        )
        if fresh:
            self._annotate(remote)

    def _annotate(self, remote: Run) -> None:
        """Send the name, tags and note as they are now, which may be later than the message."""
        with self._repo.read() as tx:
            run = runs.by_key(tx, self._run.key) or self._run
            own = run_records.annotations(tx, run.id)
        identity = {} if self._noted.borrowed else run_tags.identity(self._registry_id, run)
        run_tags.describe(self._client, remote.info.run_id, run.target, own, identity)

    # Metrics

    def _send_points(self) -> bool:
        """Send a batch of logged points. Returns whether that was all of them."""
        unsent = self._repo.query(lambda tx: outbox.next_points(tx, self._run.id, _MAX_POINTS))
        keys = {metric: names.key(metric) for metric in {part.metric for part in unsent.parts}}
        metrics = [
            Metric(keys[part.metric], value, _milliseconds(time), step)
            for part in unsent.parts
            for step, value, time in POINT.iter_unpack(part.points)
        ]
        if metrics:
            if self._remote:
                log_metrics(self._client, self._remote.info.run_id, metrics)
            with self._repo.database.write() as tx:
                outbox.note_sent(tx, self._run.id, unsent)
            self.sent += len(metrics)
        return len(metrics) < _MAX_POINTS

    def _log_results(
        self,
        remote: Run,
        model_id: str | None,
        step: int,
        values: Mapping[str, float],
        times: Mapping[str, float],
    ) -> None:
        """Log a checkpoint's metrics on the run, and on its logged model if it has one."""
        metrics = [
            # On a logged model, NaN would read back as 0, which looks like a very good loss.
            Metric(
                names.key(name),
                value,
                _milliseconds(times[name]),
                step,
                model_id=None if math.isnan(value) else model_id,
            )
            for name, value in values.items()
        ]
        log_metrics(self._client, remote.info.run_id, metrics)

    # Checkpoints

    def _add_model(self, remote: Run, message: Message) -> bool:
        """Log a checkpoint as a model. False if it must wait for the points saved with it."""
        with self._repo.read() as tx:
            if (row := checkpoints.by_id(tx, message.checkpoint_id or "")) is None:
                return True
            saved, later = row.checkpoint, outbox.recorded_later(tx, row.checkpoint.id)
            values = {name: value for name, value in saved.metrics.items() if name not in later}
            # With the timestamp of the run's own point, MLflow does not record the metric twice.
            times = outbox.logged_at(tx, self._run.id, saved.step, values)
            early = self._run.status == "running" and tx.now < message.time + _FLUSH_SECONDS
        if early and len(times) < len(values):
            return False
        if not self._repo.changed(lambda tx: outbox.mark_mirrored(tx, saved.id)):
            return True
        times = dict.fromkeys(values, saved.created.timestamp()) | times
        tags = remote.data.tags
        if self._known:
            # This fails if the run has been deleted since, which making a model would not.
            self._client.set_tag(remote.info.run_id, "tensorkeep.ref", str(self._run.target))
            tags = {}
        for name, text in run_tags.of_parents(saved).items() - tags.items():
            self._client.set_tag(remote.info.run_id, name, text)
        # Another process may have sent part of it since the run was fetched.
        outputs = _outputs((row.mirrored and self._known and self._fetch()) or remote)
        # A catalog that was rebuilt without its MLflow does not know what had been sent.
        sent_before = row.mirrored or any(output.step == saved.step for output in outputs)
        try:
            found = self._find_model(remote, saved) if sent_before else None
            model_id = found or self._make_model(remote, saved)
        except MlflowException as error:
            if not lacks_endpoint(error):
                raise
            # If the 404 came from a proxy whose MLflow is down, this raises and the message stays.
            self._client.set_tag(remote.info.run_id, "tensorkeep.checkpoints", _NOT_LISTED)
            self._log_results(remote, None, saved.step, values, times)
            self.notice = names.without_logged_models(self.uri)
            return True
        with self._repo.database.gate() as tx:
            exists = checkpoints.by_id(tx, saved.id) is not None
            checkpoints.update(tx, [saved.id], mlflow_model_id=model_id)
        if not exists:
            self._delete_model(model_id)
            return True
        self._log_results(remote, model_id, saved.step, values, times)
        if all(output.model_id != model_id for output in outputs):
            self._client.log_outputs(remote.info.run_id, [LoggedModelOutput(model_id, saved.step)])
        self._client.finalize_logged_model(model_id, "READY")
        return True

    def _find_model(self, remote: Run, saved: Checkpoint) -> str | None:
        same = f"tags.`{uris.CHECKPOINT_TAG}` = '{saved.id}'"
        found = self._client.search_logged_models([remote.info.experiment_id], same, max_results=1)
        return str(found[0].model_id) if found else None

    def _make_model(self, remote: Run, saved: Checkpoint) -> str:
        tags = {
            uris.CHECKPOINT_TAG: saved.id,
            uris.URI_TAG: uris.of_checkpoint(saved, self._repo.location.url),
            uris.NOTED_TAG: "true",
            "tensorkeep.ref": saved.ref,
        } | run_tags.of_parents(saved)
        model = self._client.create_logged_model(
            remote.info.experiment_id,
            names.logged_model(saved.run, saved.step),
            remote.info.run_id,
            tags,
            {"step": str(saved.step)},
        )
        return str(model.model_id)

    def _delete_model(self, model_id: str | None) -> None:
        # A refusal is ignored: an account may be allowed to add models but not to delete them.
        if model_id:
            or_refusal(self._client.delete_logged_model, model_id)

    def _store(self, run: MlflowRun) -> None:
        """Record in the catalog what the run's counterpart in MLflow is."""
        self._noted = run
        with self._repo.database.gate() as tx:
            if not runs.exists(tx, self._run.id):
                outbox.report_gone(tx, self._run.id, run)
                return
            # A promotion may have added a Model Registry since this object was made.
            registries = outbox.mlflow_run(tx, self._run.id).registries
            outbox.set_mlflow_run(tx, self._run.id, run._replace(registries=registries))


def _outputs(remote: Run) -> list[LoggedModelOutput]:
    return remote.outputs.model_outputs if remote.outputs else []


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
