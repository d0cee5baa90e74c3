"""The audit log."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import get as get_run, named as runs_named, within
from tensorkeep.catalog.tables import events, runs
from tensorkeep.records import Checkpoint, Event, moment
from tensorkeep.refs import Target

_e = events.c
_RUN_ID = (
    sa.select(runs.c.id)
    .where(runs.c.project == sa.bindparam("project"), runs.c.name == sa.bindparam("run"))
    .scalar_subquery()
)
_INSERT = events.insert().values(run_id=_RUN_ID)


def _insert(tx: Tx, action: str, rows: Iterable[dict[str, Any]]) -> None:
    common = {"time": tx.now, "actor": tx.actor.name, "action": action}
    tx.many(_INSERT, [row | common for row in rows])


def add(tx: Tx, action: str, target: Target | None, reason: str) -> None:
    names = {"project": target and target.project, "run": target and target.run}
    _insert(tx, action, [names | {"target": str(target or ""), "reason": reason}])


def add_all(tx: Tx, action: str, reasons: Iterable[tuple[Checkpoint, str]]) -> None:
    rows = (
        {"project": c.project, "run": c.run, "target": f"{c.project}/{c.run}"}
        | {"step": c.step, "checkpoint_id": c.id, "reason": reason}
        for c, reason in reasons
    )
    _insert(tx, action, rows)


def about(target: Target) -> sa.ColumnElement[bool]:
    """The events of a project itself; or of the run that has this name now, under any name."""
    if target.run is None:
        return _e.target == str(target)
    return _e.run_id == sa.select(runs.c.id).where(within(target)).scalar_subquery()


def concerns(column: sa.Column[str], target: Target | None) -> sa.ColumnElement[bool]:
    """A filter on a column of targets: a run and its project, or a project and all its runs."""
    if target is None:
        return sa.true()
    if target.run:
        return column.in_([str(target), f"{target.project}/"])
    return sa.func.substr(column, 1, len(str(target))) == str(target)


def _event(r: Any) -> Event:
    return Event(moment(r.time), r.actor, r.action, r.target, r.step, r.checkpoint_id, r.reason)


def recent(tx: Tx, target: Target | None, limit: int) -> list[Event]:
    """The last `limit` events, oldest first. A name that no run has now gives those of the last."""
    query = sa.select(events).order_by(_e.id.desc()).limit(limit)
    if target and target.run:
        named = sa.select(_e.run_id).where(_e.target == str(target)).order_by(_e.id.desc())
        if run := runs_named(tx, target):
            own = _e.run_id == run.id
        elif (run_id := tx.scalar(named.limit(1))) is not None:
            own = sa.and_(_e.run_id == run_id, concerns(_e.target, Target(target.project)))
        else:
            get_run(tx, target)  # This says that there is none.
        query = query.where(own | about(Target(target.project)))
    elif target:
        theirs = _e.run_id.in_(sa.select(runs.c.id).where(within(target)))
        query = query.where(concerns(_e.target, target) | theirs)
    return [_event(row) for row in reversed(tx.rows(query))]


def removal_of_step(tx: Tx, run: Target, step: int | None) -> Event | None:
    """The last removal of that step; with None, of any."""
    return _last_removal(tx, "remove", about(run), sa.true() if step is None else _e.step == step)


def removal(tx: Tx, checkpoint_id: str) -> Event | None:
    return _last_removal(tx, "remove", _e.checkpoint_id == checkpoint_id) or _last_removal(
        tx, "remove attachment", _e.checkpoint_id == checkpoint_id
    )


def _last_removal(tx: Tx, action: str, *which: sa.ColumnElement[bool]) -> Event | None:
    query = sa.select(events).where(_e.action == action, *which)
    row = tx.first(query.order_by(_e.id.desc()).limit(1))
    return _event(row) if row else None
