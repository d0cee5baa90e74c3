"""`Runs`, in the catalog."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorkeep import configs
from tensorkeep.annotations import Changes
from tensorkeep.backend.interface import Results, RunHandle, StartRequest
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import (
    checkpoints,
    finished_runs,
    holds,
    listing,
    messages,
    points,
    policies,
    run_records,
    runs,
    scores,
    standings,
)
from tensorkeep.catalog.database import DisconnectedError, Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.errors import ConflictError, NotFoundError, UnavailableError
from tensorkeep.maintenance import debris
from tensorkeep.metrics.chunks import Chunk
from tensorkeep.records import Attempt, Checkpoint, RunInfo, RunStatus, Standing
from tensorkeep.refs import Target, check_name, parse_ranking
from tensorkeep.retention.policy import check_fits
from tensorkeep.search.conditions import parse
from tensorkeep.tracking.sqlite_uris import anchored

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series

log = logging.getLogger("tensorkeep")


def _chosen(tx: Tx, request: StartRequest) -> Target:
    """The run that the request starts or resumes."""
    wanted, taken = request.target, request.numbered
    if request.resume and taken is None:
        return wanted
    if request.resume and (last := runs.last_numbered(tx, wanted)):
        return replace(wanted, run=last)
    free = runs.free_name(tx, wanted, bare=taken is None, taken=taken or ())
    return replace(wanted, run=check_name(free, "run"))


def _differ(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    """Whether they are two experiments. The key `overwrite` is ignored, and NaN equals NaN."""
    old, new = configs.flatten_config(before), configs.flatten_config(after)
    return any(
        old.get(key) != new.get(key) and repr(old.get(key)) != repr(new.get(key))
        for key in (old.keys() | new.keys()) - {"overwrite"}
    )


class LocalRuns(Topic):
    def find(self, target: Target | None) -> list[RunInfo]:
        return self._within(target, lambda tx: listing.find(tx, target))

    def search(self, project: Target | None, where: str | None, sort: str | None) -> list[RunInfo]:
        conditions = [] if where is None else parse(where)
        ranking = None if sort is None else parse_ranking(sort)

        def ask(tx: Tx) -> list[RunInfo]:
            if project:
                runs.check_project(tx, project.project)
            return listing.find(tx, project, conditions, ranking)

        return self.repo.query(ask)

    def check_project(self, project: str) -> None:
        self.repo.query(lambda tx: runs.check_project(tx, project))

    def name_of(self, key: str) -> Target | None:
        run = self.repo.query(lambda tx: runs.by_key(tx, key))
        return run.target if run else None

    def annotate(self, run: Target, changes: Changes) -> RunInfo:
        return self._change_run(run, lambda tx, row: run_records.annotate(tx, row, changes))

    def rename(self, run: Target, new: Target) -> RunInfo:
        return self._change_run(run, lambda tx, row: run_records.rename(tx, row, new))

    def _change_run(self, run: Target, change: Callable[[Tx, RunRow], None]) -> RunInfo:
        # By id, since a repeat after a lost connection may find it under its new name.
        run_id = self.repo.query(lambda tx: runs.get(tx, run)).id

        def changed(tx: Tx) -> RunInfo:
            change(tx, runs.check_writable(runs.by_id(tx, run_id)))
            return listing.find(tx, runs.by_id(tx, run_id).target)[0]

        return self.repo.changed(changed)

    def attempts(self, run: Target) -> list[Attempt]:
        found = self.repo.query(lambda tx: runs.list_attempts(tx, runs.get(tx, run).id))
        return [replace(attempt, config=configs.redacted(attempt.config)) for attempt in found]

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series":
        from tensorkeep.metrics.series import assemble

        segments = self.repo.query(lambda tx: points.read(tx, runs.get(tx, run).id, metric))
        return assemble(segments, abandoned=abandoned)

    def results(self, run: Target) -> Results:
        return self.repo.query(lambda tx: scores.results(tx, runs.get(tx, run).id))

    def standings(self, project: Target | None, metric: str) -> dict[str, Standing]:
        return self.repo.query(lambda tx: standings.by_key(tx, project, metric))

    def start(self, request: StartRequest) -> RunHandle:
        token, given, overwrote = request.token, request.config, False
        lent = request.mlflow_run and (anchored(request.mlflow_run[0]), request.mlflow_run[1])

        def change(tx: Tx) -> RunHandle:
            nonlocal overwrote  # A repeat after a lost connection finds the new config stored.
            if (run_id := runs.of_attempt(tx, token)) is None:
                self.mirror.settings.remember(tx, active_uri=lent[0] if lent else None)
                target = _chosen(tx, request)
                row = runs.check_writable(runs.named(tx, target) or runs.create(tx, target, {}))
                run_id = row.id
                stored, _ = runs.config_and_signature(tx, run_id)
                config = stored if given is None else configs.placed(given, target.run or "")
                overwrote = _differ(stored, config) and checkpoints.newest(tx, run_id) is not None
                runs.take_over(tx, run_id, token, config)
                runs.add_attempt(tx, run_id, token, config, request.environment)
                if request.signature is not None:
                    runs.update(tx, run_id, signature=request.signature)
                if request.keep:
                    policies.put(tx, target, request.keep.to_dict())
                messages.started(tx, run_id, lent)
                run_records.annotate(tx, row, request.tags)
            segment = points.begin_segment(tx, run_id, None)
            row, described = runs.by_id(tx, run_id), runs.config_and_signature(tx, run_id)
            return RunHandle(run_id, row.target, token, *described, segment, overwrote, row.key)

        check_fits(request.keep, request.target)
        self.repo.open(create=True)
        # Pruning clears these files too, but a trainer that dies in every save never prunes.
        try:
            debris.clear(self.repo)
        except DisconnectedError:
            raise
        except UnavailableError as error:
            log.warning("The files of a killed save were left for `tensorkeep gc`: %s", error)
        return self.repo.changed(change)

    def start_import(
        self, hold: str, run: Target, config: dict[Any, Any], created: float
    ) -> RunHandle:
        def change(tx: Tx) -> RunHandle:
            if not holds.lock(tx, hold, f"import {run}"):
                raise ConflictError(
                    f"Another import or average into {run} is running. Wait for it."
                )
            self.mirror.settings.remember(tx)
            run_id = finished_runs.find_or_create(tx, run, config, created)
            runs.check_writable(runs.by_id(tx, run_id))
            return RunHandle(run_id, run, "", *runs.config_and_signature(tx, run_id))

        self.repo.open(create=True)
        return self.repo.changed(change)

    def knows(self, run: RunHandle) -> bool:
        try:
            return self.repo.query(lambda tx: runs.of_attempt(tx, run.token)) is not None
        except NotFoundError:
            return False

    def check_owner(self, run: RunHandle) -> None:
        with self.repo.read() as tx:
            runs.check_owner(tx, run.id, run.token)

    def heartbeat(self, run: RunHandle) -> None:
        with self.repo.write() as tx:
            runs.heartbeat(tx, run.id, run.token)

    def log(self, run: RunHandle, chunks: Sequence[Chunk], *, retry: bool) -> None:
        def write() -> None:
            with self.repo.write() as tx:
                points.write(tx, run.id, chunks)

        self.repo.database.retried(write) if retry else write()
        self.mirror.wake()

    def begin_segment(self, run: RunHandle, restored: Checkpoint | None) -> int:
        def change(tx: Tx) -> int:
            runs.check_writable(runs.by_id(tx, run.id))
            if restored:
                runs.note_restore(tx, run.token, restored.step)
            return points.begin_segment(tx, run.id, restored)

        return self.repo.changed(change)

    def end(self, run: RunHandle, status: RunStatus) -> None:
        def change(tx: Tx) -> None:
            if runs.end(tx, run.id, run.token, status):
                messages.leave(tx, run.id, "ended", status=status)

        if run.token:
            self.pruning.finish(run.token)
            self.repo.changed(change)
        # Outside the gate, since it may read many points. A run that was asked to stop has little
        # time, and is left to `gc`.
        if run.token and status != "interrupted":
            with suppress(UnavailableError), self.repo.write() as tx:
                standings.settle(tx, run.id)
        if run.token and status == "finished":
            self.pruning.after_finish(run.id)
        # A server stays up to send what is left, so its clients need not wait for MLflow.
        if self.repo.actor is None:
            self.mirror.finish(run.id)
