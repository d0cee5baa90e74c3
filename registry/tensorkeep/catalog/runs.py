"""Runs: their names, their owners and their attempts."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import attempts, checkpoints, runs, series
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.records import Attempt, RunInfo, RunStatus, moment
from tensorkeep.refs import Target
from tensorkeep.settings import has_exited, lifetime, this_process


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


def within(target: Target | None) -> sa.ColumnElement[bool]:
    if target is None:
        return sa.true()
    project = runs.c.project == target.project
    return project if target.run is None else sa.and_(project, runs.c.name == target.run)


def _status(tx: Tx, row: Any) -> RunStatus:
    lost = row.status == "running" and (row.expires < tx.now or has_exited(row.process))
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
    if found := find(tx, target):
        return found[0]
    names = tx.scalars(sa.select(runs.c.name).where(runs.c.project == target.project))
    close = get_close_matches(target.run or "", names, n=1)
    hint = f"Did you mean {Target(target.project, close[0]).short}? " if close else ""
    raise NotFoundError(f"No run {target}. {hint}`tensorkeep runs` lists all.")


def free_name(tx: Tx, target: Target, *, bare: bool, taken: Callable[[str], bool]) -> str:
    """The first free one of `name` (only if `bare`), `name_1`, `name_2`, …"""
    base = target.run or ""
    like = sa.and_(runs.c.project == target.project, runs.c.name.startswith(base, autoescape=True))
    used = set(tx.scalars(sa.select(runs.c.name).where(like)))
    numbered = (f"{base}_{number}" for number in itertools.count(1))
    names = itertools.chain([base] if bare else [], numbered)
    return next(name for name in names if name not in used and not taken(name))


def last_numbered(tx: Tx, target: Target) -> str | None:
    """The newest run among `name_1`, `name_2`, …"""
    stem = f"{target.run}_"
    query = (
        sa.select(runs.c.name).where(runs.c.project == target.project).order_by(runs.c.id.desc())
    )
    names = tx.scalars(query.where(runs.c.name.startswith(stem, autoescape=True)))
    return next((n for n in names if n.startswith(stem) and n[len(stem) :].isdecimal()), None)


def create(tx: Tx, target: Target, config: dict[Any, Any], created: float | None = None) -> RunRow:
    """A finished run that nobody owns."""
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
    """The number of runs that this changed."""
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


def take_over(tx: Tx, run_id: int, token: str, config: dict[Any, Any]) -> None:
    alive = {"process": this_process(), "expires": tx.now + lifetime(), "updated": tx.now}
    update(tx, run_id, status="running", owner=token, config=config, **alive)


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
    tx.execute(owned.values(expires=tx.now + lifetime()))


def end(tx: Tx, run_id: int, token: str, status: RunStatus) -> bool:
    """False if another process has taken the run over."""
    owned = runs.update().where(runs.c.id == run_id, runs.c.owner == token)
    return tx.execute(owned.values(status=status)) > 0


def list_attempts(tx: Tx, run_id: int) -> list[Attempt]:
    rows = tx.rows(sa.select(attempts).where(attempts.c.run_id == run_id).order_by(attempts.c.id))
    return [Attempt(moment(r.started), r.config, r.environment, r.restored_step) for r in rows]


def describe(tx: Tx, target: Target | None) -> list[RunInfo]:
    metrics = defaultdict(list)
    for row in tx.rows(
        sa.select(series).join(runs).where(within(target)).order_by(series.c.metric)
    ):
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
