"""The audit log."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import events
from tensorkeep.records import Checkpoint, Event, moment
from tensorkeep.refs import Target


def add(tx: Tx, action: str, target: Target | None, reason: str) -> None:
    row = {"action": action, "target": str(target or ""), "reason": reason}
    tx.execute(events.insert().values(**row, time=tx.now, actor=tx.actor.name))


def add_all(tx: Tx, action: str, reasons: Iterable[tuple[Checkpoint, str]]) -> None:
    common = {"time": tx.now, "actor": tx.actor.name, "action": action}
    rows = [
        {"target": f"{c.project}/{c.run}", "step": c.step, "checkpoint_id": c.id, "reason": reason}
        | common
        for c, reason in reasons
    ]
    tx.many(events.insert(), rows)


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
    """The last `limit` events, oldest first."""
    query = sa.select(events).order_by(events.c.id.desc()).limit(limit)
    query = query.where(concerns(events.c.target, target))
    return [_event(row) for row in reversed(tx.rows(query))]


def removal(tx: Tx, run: Target, *, step: int | None, checkpoint_id: str | None) -> Event | None:
    """The last removal of that step or that checkpoint."""
    which = events.c.step == step if step is not None else events.c.checkpoint_id == checkpoint_id
    query = sa.select(events).where(events.c.target == str(run), events.c.action == "remove", which)
    row = tx.first(query.order_by(events.c.id.desc()).limit(1))
    return _event(row) if row else None
