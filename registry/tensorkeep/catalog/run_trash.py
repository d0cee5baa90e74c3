"""Whole runs in the trash. Their checkpoints and attachments lie there too, as entries."""

import sqlalchemy as sa

from tensorkeep.catalog import (
    audit,
    blobs,
    checkpoints,
    marks,
    messages,
    outbox,
    policies,
    run_records,
    runs,
    tables,
    trash,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.records import TrashedRun, moment
from tensorkeep.refs import Target
from tensorkeep.settings import TRASH_SECONDS

WITH_RUN = "its run was removed"
"""The reason of the entries that went with their run, and come back with it."""
_r = tables.runs.c


def put(tx: Tx, run: RunRow, rows: list[checkpoints.Row]) -> None:
    """`rows` are all that it has outside the trash."""
    trash.put(tx, "checkpoint", [(row, WITH_RUN) for row in rows])
    runs.update(tx, run.id, removed=tx.now, removed_in=tx.advance())
    run_records.publish(tx, run.id)
    audit.add(tx, "remove run", run.target, "by hand")
    messages.leave(tx, run.id, "removed")


def _companions(tx: Tx, target: Target | None) -> list[checkpoints.Row]:
    return [entry.row for entry in trash.entries(tx, target) if entry.item.reason == WITH_RUN]


def take_back(tx: Tx, run: RunRow, reason: str) -> set[str]:
    """Returns the ids of what came back with it."""
    ids = {row.checkpoint.id for row in _companions(tx, run.target)}
    trash.bring_back(tx, ids)
    # If a policy removes its checkpoints now, they get the full time in the trash.
    runs.update(tx, run.id, removed=None, removed_in=None, pruned_under=None)
    run_records.publish(tx, run.id)
    audit.add(tx, "undelete run", run.target, reason)
    messages.leave(tx, run.id, "undeleted")
    return ids


def entry(run: RunRow, rows: list[checkpoints.Row], now: float) -> TrashedRun:
    count = sum(row.file is None for row in rows)
    size, removed = sum(row.checkpoint.size for row in rows), run.removed or now
    times = moment(removed), moment(removed + TRASH_SECONDS)
    return TrashedRun(run.project, run.name, count, size, *times)


def entries(tx: Tx, target: Target | None) -> list[TrashedRun]:
    """In the order of removal."""
    found = runs.where(tx, runs.within(target), ~runs.OUTSIDE_TRASH)
    rows: dict[int, list[checkpoints.Row]] = {run.id: [] for run in found}
    for row in _companions(tx, target) if found else ():
        rows.get(row.run_id, []).append(row)
    return [entry(run, rows[run.id], tx.now) for run in sorted(found, key=lambda r: r.removed or 0)]


def holds_checkpoints(tx: Tx, run: RunRow) -> bool:
    c = tables.checkpoints.c
    return tx.first(sa.select(c.id).where(c.run_id == run.id).limit(1)) is not None


def removals(tx: Tx) -> dict[str, int]:
    """For each checkpoint of a run in the trash, the generation in which the run went there."""
    query = sa.select(tables.checkpoints.c.id, _r.removed_in).join(tables.runs)
    return {id_: at for id_, at in tx.rows(query.where(~runs.OUTSIDE_TRASH))}  # noqa: C416


def restart(tx: Tx) -> None:
    """Give the runs in the trash their full time again, as a rebuild gives their checkpoints."""
    tx.execute(tables.runs.update().where(~runs.OUTSIDE_TRASH).values(removed=tx.now))


def due(tx: Tx, *, expired: bool, run_id: int | None = None) -> list[RunRow]:
    """The runs in the trash whose checkpoints are all gone; if `expired`, after their time."""
    # As a range, since only then is the index used: this is asked after each save.
    since = _r.removed.between(-1e18, tx.now - TRASH_SECONDS if expired else 1e18)
    empty = ~sa.exists().where(tables.checkpoints.c.run_id == _r.id)
    return runs.where(tx, since, empty, sa.true() if run_id is None else _r.id == run_id)


def free(tx: Tx, run: RunRow) -> None:
    """Drop all rows of a run that has no checkpoints left, but for its events in the audit log."""
    audit.add(tx, "free run", run.target, "it left the trash, and its name is free")
    attempts = tables.attempts.c
    keys = tx.scalars(sa.select(attempts.key).where(attempts.run_id == run.id))
    blobs.condemn(tx, marks.bury(tx, [run.key, *map(marks.of_attempt, keys)]))
    outbox.take_leave(tx, run.id)
    policies.move(tx, run.target, None)
    scores = tables.scores.c
    tx.execute(tables.scores.delete().where(scores.result == sa.true(), scores.run_id == run.id))
    for table in (tables.journal, tables.chunks, tables.series, tables.segments, tables.attempts):
        tx.execute(table.delete().where(table.c.run_id == run.id))
    tx.execute(tables.runs.delete().where(_r.id == run.id))
    last = tables.registry.c.last_freed_run
    tx.execute(tables.registry.update().where(last < run.id).values(last_freed_run=run.id))
