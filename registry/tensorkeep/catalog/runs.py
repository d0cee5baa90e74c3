"""Runs: their names, their owners and their attempts."""

import itertools
import socket
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.liveness import is_live, term
from tensorkeep.catalog.tables import attempts, checkpoints, runs, series, tokens
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.records import Attempt, RunInfo, RunStatus, moment
from tensorkeep.refs import Target


@dataclass(frozen=True)
class RunRow:
    id: int
    project: str
    name: str
    status: RunStatus
    owner: str
    updated: float
    pruned_under: str | None
    retention: bool

    @property
    def target(self) -> Target:
        return Target(self.project, self.name)


_BRIEF = sa.select(*(c for c in runs.c if c.name not in ("config", "signature", "mlflow_state")))
_BY_NAME = _BRIEF.where(
    runs.c.project == sa.bindparam("project"), runs.c.name == sa.bindparam("name")
)
_RUNNING_ELSEWHERE = _BRIEF.where(runs.c.status == "running", runs.c.host != sa.bindparam("host"))


def within(target: Target | None) -> sa.ColumnElement[bool]:
    if target is None:
        return sa.true()
    project = runs.c.project == target.project
    return project if target.run is None else sa.and_(project, runs.c.name == target.run)


def _status(tx: Tx, row: Any) -> RunStatus:
    lost = row.status == "running" and not is_live(tx, row)
    return "lost" if lost else row.status


def _brief(tx: Tx, r: Any) -> RunRow:
    status = _status(tx, r)
    return RunRow(r.id, r.project, r.name, status, r.owner, r.updated, r.pruned_under, r.retention)


def find(tx: Tx, target: Target | None) -> list[RunRow]:
    return [_brief(tx, row) for row in tx.rows(_BRIEF.where(within(target)).order_by(runs.c.id))]


def projects(tx: Tx) -> list[str]:
    return sorted(tx.scalars(sa.select(runs.c.project).distinct()))


def by_id(tx: Tx, run_id: int) -> RunRow:
    return _brief(tx, tx.first(_BRIEF.where(runs.c.id == run_id)))


def get(tx: Tx, target: Target) -> RunRow:
    if row := tx.first(_BY_NAME, project=target.project, name=target.run):
        return _brief(tx, row)
    # A token that is bound to this project must not learn the names of other projects.
    bound = sa.exists().where(tokens.c.project == target.project, tokens.c.revoked.is_(None))
    namesakes = sa.select(runs.c.project).where(runs.c.name == target.run, ~bound)
    namesakes = namesakes.order_by(runs.c.project)
    meant = [Target(project, target.run) for project in tx.scalars(namesakes.limit(5))]
    if not meant:
        names = tx.scalars(sa.select(runs.c.name).where(runs.c.project == target.project))
        close = get_close_matches(target.run or "", names, n=1)
        meant = [Target(target.project, name) for name in close]
    hint = f"Did you mean {' or '.join(each.short for each in meant)}? " if meant else ""
    raise NotFoundError(f"No run {target}. {hint}`tensorkeep runs` lists all.")


def _names_starting(project: str, stem: str) -> sa.Select[Any]:
    like = runs.c.name.startswith(stem, autoescape=True)
    return sa.select(runs.c.name).where(runs.c.project == project, like)


def free_name(tx: Tx, target: Target, *, bare: bool, taken: Collection[str]) -> str:
    """The first free one of `name` (only if `bare`), `name_1`, `name_2`, …"""
    base = target.run or ""
    used = set(tx.scalars(_names_starting(target.project, base)))
    numbered = (f"{base}_{number}" for number in itertools.count(1))
    names = itertools.chain([base] if bare else [], numbered)
    return next(name for name in names if name not in used and name not in taken)


def last_numbered(tx: Tx, target: Target) -> str | None:
    """The newest run among `name_1`, `name_2`, …"""
    stem = f"{target.run}_"
    names = tx.scalars(_names_starting(target.project, stem).order_by(runs.c.id.desc()))
    return next((n for n in names if n.startswith(stem) and n[len(stem) :].isdecimal()), None)


def create(tx: Tx, target: Target, config: dict[Any, Any], created: float | None = None) -> RunRow:
    """Add a run that is finished and has no owner. `take_over` starts it."""
    insert = runs.insert().values(
        project=target.project,
        name=target.run,
        status="finished",
        owner="",
        process="",
        expires=0,
        created=created or tx.now,
        updated=tx.now,
        config=config,
        retention=True,
    )
    return by_id(tx, tx.scalar(insert.returning(runs.c.id)))


def update(tx: Tx, run_id: int, **values: Any) -> None:
    tx.execute(runs.update().where(runs.c.id == run_id).values(**values))


def set_retention(tx: Tx, target: Target | None, on: bool) -> int:
    """Turn retention on or off. Returns the number of runs that this changed."""
    differing = runs.update().where(within(target), runs.c.retention != on)
    return tx.execute(differing.values(retention=on, pruned_under=None))


def any_mirrored(tx: Tx) -> bool:
    return tx.first(sa.select(runs.c.id).where(runs.c.mlflow_run_id.is_not(None))) is not None


def config_and_signature(tx: Tx, run_id: int) -> tuple[dict[Any, Any], dict[str, Any] | None]:
    row = tx.first(sa.select(runs.c.config, runs.c.signature).where(runs.c.id == run_id))
    return row.config, row.signature


def add_attempt(
    tx: Tx, run_id: int, token: str, config: dict[Any, Any], environment: dict[str, Any]
) -> None:
    row = {"token": token, "run_id": run_id, "config": config, "environment": environment}
    tx.execute(attempts.insert().values(**row, started=tx.now))


def _term(tx: Tx) -> dict[str, Any]:
    return term(tx) | {"host": socket.gethostname()}


def live_elsewhere(tx: Tx, host: str) -> tuple[str, Target] | None:
    """Another host than this, and a live run whose rows are written from there."""
    rows = tx.rows(_RUNNING_ELSEWHERE, host=host)
    return next(((r.host, Target(r.project, r.name)) for r in rows if is_live(tx, r)), None)


def take_over(tx: Tx, run_id: int, token: str, config: dict[Any, Any]) -> None:
    """Make the attempt with this `token` the run's owner."""
    update(tx, run_id, status="running", owner=token, config=config, updated=tx.now, **_term(tx))


def follow(tx: Tx, run_id: int) -> None:
    """Have the run count as running, with no owner, for as long as a copy repeats this."""
    update(tx, run_id, status="running", owner="", **_term(tx))


def of_attempt(tx: Tx, token: str) -> int | None:
    run_id: int | None = tx.scalar(sa.select(attempts.c.run_id).where(attempts.c.token == token))
    return run_id


def note_restore(tx: Tx, token: str, step: int) -> None:
    first = sa.and_(attempts.c.token == token, attempts.c.restored_step.is_(None))
    tx.execute(attempts.update().where(first).values(restored_step=step))


def check_owner(tx: Tx, run_id: int, token: str) -> None:
    run = by_id(tx, run_id)
    if run.owner != token:
        raise ConflictError(
            f"Run {run.target} was resumed elsewhere, and the newer process owns it now. "
            "Stop this one, or save under another name."
        )


def heartbeat(tx: Tx, run_id: int, token: str) -> None:
    owned = runs.update().where(runs.c.id == run_id, runs.c.owner == token)
    tx.execute(owned.values(**_term(tx)))


def end(tx: Tx, run_id: int, token: str, status: RunStatus) -> bool:
    """Set the run's last status. Returns False if another process has taken the run over."""
    owned = runs.update().where(runs.c.id == run_id, runs.c.owner == token)
    return tx.execute(owned.values(status=status)) > 0


def list_attempts(tx: Tx, run_id: int) -> list[Attempt]:
    rows = tx.rows(sa.select(attempts).where(attempts.c.run_id == run_id).order_by(attempts.c.id))
    return [Attempt(moment(r.started), r.config, r.environment, r.restored_step) for r in rows]


def describe(tx: Tx, target: Target | None) -> list[RunInfo]:
    metrics = defaultdict(list)
    logged = sa.select(series).join(runs).where(within(target))
    for row in tx.rows(logged.order_by(series.c.metric)):
        metrics[row.run_id].append(row)
    slimmed = sa.case((checkpoints.c.slimmed, checkpoints.c.optimizer_size), else_=0)
    saved = (
        sa.select(
            checkpoints.c.run_id,
            sa.func.count().label("number"),
            sa.func.sum(checkpoints.c.size - slimmed).label("bytes"),
        )
        .join(runs)
        .where(within(target), ~checkpoints.c.trashed, checkpoints.c.file.is_(None))
        .group_by(checkpoints.c.run_id)
        .subquery()
    )
    latest_step = (
        sa.select(checkpoints.c.step)
        .where(checkpoints.c.run_id == runs.c.id, ~checkpoints.c.trashed)
        .where(checkpoints.c.file.is_(None))
        .order_by(checkpoints.c.rank.desc(), checkpoints.c.step.desc())
        .limit(1)
        .scalar_subquery()
    )
    query = _BRIEF.add_columns(
        runs.c.config, runs.c.signature, saved.c.number, saved.c.bytes, latest_step.label("at")
    )
    query = query.outerjoin(saved, saved.c.run_id == runs.c.id).where(within(target))
    return [_info(tx, row, metrics[row.id]) for row in tx.rows(query.order_by(runs.c.id))]


def _info(tx: Tx, row: Any, metrics: list[Any]) -> RunInfo:
    segment = max((metric.segment_id for metric in metrics), default=None)
    steps = [metric.last_step for metric in metrics if metric.segment_id == segment]
    return RunInfo(
        project=row.project,
        name=row.name,
        status=_status(tx, row),
        created=moment(row.created),
        updated=moment(row.updated),
        config=row.config,
        last_step=max(steps if row.at is None else [*steps, row.at], default=None),
        metrics={metric.metric: float(metric.last) for metric in metrics},
        lowest={metric.metric: metric.lowest for metric in metrics if metric.lowest is not None},
        highest={metric.metric: metric.highest for metric in metrics if metric.highest is not None},
        checkpoints=row.number or 0,
        size=int(row.bytes or 0),
        mlflow_run_id=row.mlflow_run_id,
        signature=row.signature,
    )
