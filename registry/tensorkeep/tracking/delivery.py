"""Sending one run's backlog. Each step may be repeated after a crash, and then adds nothing."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import partial

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag, ViewType

from tensorkeep import configs
from tensorkeep.catalog import checkpoints, outbox, runs, schema
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.outbox import Message, Twin
from tensorkeep.records import Checkpoint
from tensorkeep.tracking import names, uris
from tensorkeep.tracking.connection import if_exists
from tensorkeep.tracking.experiments import experiment_id
from tensorkeep.vault.vault import Vault

_MESSAGES = 20
_POINTS = 4000
_FLUSH_SECONDS = 10
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "lost": "KILLED"}


class Delivery:
    """One bounded round, made under the run's lock. `uri` is the MLflow that it last spoke to."""

    def __init__(
        self, vault: Vault, connect: Callable[[str], MlflowClient], home: str, run_id: int
    ) -> None:
        self._vault, self._connect, self._home = vault, connect, home
        with vault.read() as tx:
            self._run, self._twin = runs.by_id(tx, run_id), outbox.twin(tx, run_id)
            self._messages = outbox.next_messages(tx, run_id, _MESSAGES)
            self._registry_id = schema.header(tx).id
        self.uri = self._twin.uri or home
        self.sent = 0
        self._remote: Run | None = None

    @property
    def _client(self) -> MlflowClient:
        return self._connect(self.uri)

    def send(self) -> bool:
        """True if nothing is left of what the run had when the round began."""
        if not self._messages or self._messages[0].kind != "started":
            self._attach()
        for message in self._messages:
            if message.kind == "ended" and not self._send_points():
                return False
            if not self._send_message(message):
                self._send_points()
                return False
            self._write(partial(outbox.drop, message=message))
            self.sent += 1
        return self._send_points() and len(self._messages) < _MESSAGES

    def _send_message(self, message: Message) -> bool:
        payload = message.payload
        if message.kind == "started":
            self._start(message)
        elif message.kind == "freed":
            self._delete_model(payload["model_id"])
        elif self._remote is None:
            pass  # Someone deleted the run in MLflow, which then takes nothing more for it.
        elif message.kind == "checkpoint":
            return self._add_model(self._remote, message)
        elif message.kind == "recorded":
            times = dict.fromkeys(payload["metrics"], message.time)
            model_id = self._model_id(message.checkpoint_id or "")
            self._log_results(self._remote, model_id, payload["step"], payload["metrics"], times)
        elif not self._twin.borrowed:
            ended = _milliseconds(payload.get("at", message.time))
            self._client.set_terminated(self._remote.info.run_id, _STATUS[payload["status"]], ended)
            self._note(self._twin._replace(running=False))
        return True

    # The run

    def _attach(self) -> None:
        remote = self._fetch()
        if remote is None:
            remote = self._own_run(self._run.updated)
            self._describe(remote, None, fresh=True)
            if self._run.status != "running":
                self._client.set_terminated(remote.info.run_id, _STATUS[self._run.status])
            self._note(
                self._twin._replace(id=remote.info.run_id, running=self._run.status == "running")
            )
        self._remote = remote if remote.info.lifecycle_stage == "active" else None

    def _fetch(self) -> Run | None:
        return if_exists(self._client.get_run, self._twin.id) if self._twin.id else None

    def _start(self, message: Message) -> None:
        before = self._twin.id
        if active := message.payload["active"]:
            self._move(None if active[0] == self._home else active[0], active[1])
        remote = self._fetch()
        if remote is None or remote.info.lifecycle_stage != "active":
            remote = self._own_run(message.time)
        if not self._twin.borrowed and remote.info.status != "RUNNING":
            self._client.update_run(remote.info.run_id, "RUNNING")
        self._describe(remote, message.payload["attempt"], fresh=remote.info.run_id != before)
        self._note(self._twin._replace(id=remote.info.run_id, running=not self._twin.borrowed))
        self._remote = remote

    def _move(self, uri: str | None, borrowed: str | None) -> None:
        earlier = {*self._twin.earlier, self._twin.uri} - {uri}
        self._twin = Twin(borrowed, bool(borrowed), uri, tuple(sorted(filter(None, earlier))))
        self.uri = uri or self._home

    def _own_run(self, started: float) -> Run:
        self._move(None, None)
        experiment = experiment_id(self._client, self._run.project)
        digest = hashlib.sha256(str(self._run.target).encode()).hexdigest()[:16]
        identity = f"{self._registry_id}-{digest}"
        same = f"tags.`{uris.RUN_TAG}` = '{identity}'"
        if found := self._client.search_runs([experiment], same, ViewType.ACTIVE_ONLY, 1):
            return self._client.get_run(found[0].info.run_id)
        tags = {uris.RUN_TAG: identity}
        return self._client.create_run(experiment, _milliseconds(started), tags, self._run.name)

    def _describe(self, remote: Run, attempt: int | None, *, fresh: bool) -> None:
        run_id, start = (
            remote.info.run_id,
            self._vault.query(lambda tx: outbox.start(tx, self._run.id, attempt)),
        )
        facts = configs.flatten({"ref": self._run.target, **start.environment})
        tags = {f"tensorkeep.{name}": fact for name, fact in facts.items() if fact}
        if (commit := facts.get("git_commit")) and not self._twin.borrowed:
            tags["mlflow.source.git.commit"] = commit
        if start.config and (fresh or repr(start.config) != repr(start.previous_config)):
            file = "config.yaml" if fresh else f"config-{start.number}.yaml"
            path = f"tensorkeep/{file}" if self._twin.borrowed else file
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

    # Metrics

    def _send_points(self) -> bool:
        """True if that was all of them."""
        unsent = self._vault.query(lambda tx: outbox.next_points(tx, self._run.id, _POINTS))
        keys = {chunk.metric: names.key(chunk.metric) for chunk in unsent}
        metrics = [
            Metric(keys[chunk.metric], value, _milliseconds(time), step)
            for chunk in unsent
            for step, value, time in chunk.points
        ]
        if metrics:
            if self._remote:
                self._client.log_batch(self._remote.info.run_id, metrics)
            self._write(lambda tx: outbox.note_sent(tx, self._run.id, unsent))
            self.sent += len(metrics)
        return len(metrics) < _POINTS

    def _log_results(
        self,
        remote: Run,
        model_id: str | None,
        step: int,
        values: Mapping[str, float],
        times: Mapping[str, float],
    ) -> None:
        metrics = [
            # A model's NaN would read back as 0, which is a very good loss.
            Metric(
                names.key(name),
                value,
                _milliseconds(times[name]),
                step,
                model_id=None if math.isnan(value) else model_id,
            )
            for name, value in values.items()
        ]
        self._client.log_batch(remote.info.run_id, metrics)

    # Checkpoints

    def _add_model(self, remote: Run, message: Message) -> bool:
        """False if it has to wait for the points that were logged with the checkpoint."""
        with self._vault.read() as tx:
            if (row := checkpoints.by_id(tx, message.checkpoint_id or "")) is None:
                return True
            saved, later = row.checkpoint, outbox.recorded_later(tx, row.checkpoint.id)
            values = {name: value for name, value in saved.metrics.items() if name not in later}
            # Under its point's own time, MLflow takes a model's metric for that same point.
            times = outbox.logged_at(tx, self._run.id, saved.step, values)
            early = self._run.status == "running" and tx.now < message.time + _FLUSH_SECONDS
        if early and len(times) < len(values):
            return False
        if not self._vault.changed(lambda tx: outbox.expose(tx, saved.id)):
            return True
        found = self._find_model(remote, saved) if row.mirrored else None
        model_id = found or self._make_model(remote, saved)
        with self._vault.database.gate() as tx:
            exists = checkpoints.by_id(tx, saved.id) is not None
            checkpoints.update(tx, [saved.id], mlflow_model_id=model_id)
        if not exists:
            self._delete_model(model_id)
            return True
        times = dict.fromkeys(values, saved.created.timestamp()) | times
        self._log_results(remote, model_id, saved.step, values, times)
        outputs = remote.outputs.model_outputs if remote.outputs else []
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
            uris.URI_TAG: uris.of_checkpoint(saved, self._vault.url),
            "tensorkeep.ref": saved.ref,
        }
        model = self._client.create_logged_model(
            remote.info.experiment_id,
            names.logged_model(saved.run, saved.step),
            remote.info.run_id,
            tags,
            {"step": str(saved.step)},
        )
        return str(model.model_id)

    def _model_id(self, checkpoint_id: str) -> str | None:
        model_id = self._vault.query(lambda tx: outbox.model_ids(tx, [checkpoint_id])).get(
            checkpoint_id
        )
        return model_id if model_id and if_exists(self._client.get_logged_model, model_id) else None

    def _delete_model(self, model_id: str | None) -> None:
        if model_id and if_exists(self._client.get_logged_model, model_id):
            self._client.delete_logged_model(model_id)

    def _note(self, twin: Twin) -> None:
        self._twin = twin
        self._write(lambda tx: outbox.set_twin(tx, self._run.id, twin))

    def _write(self, change: Callable[[Tx], None]) -> None:
        with self._vault.database.write() as tx:
            change(tx)


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
