"""Evaluation results, and which checkpoints live watchers still wait to score."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog import checkpoints, holds, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import evaluations
from tensorkeep.records import Evaluation, moment


def record(
    tx: Tx,
    row: checkpoints.Row,
    name: str,
    metrics: Mapping[str, float],
    details: Mapping[str, Any] | None = None,
    error: str | None = None,
) -> None:
    """Add to the checkpoint's evaluation of that name, and to the checkpoint's own metrics."""
    saved = row.checkpoint
    which = sa.and_(evaluations.c.checkpoint_id == saved.id, evaluations.c.name == name)
    before = tx.first(sa.select(evaluations).where(which))
    tx.execute(evaluations.delete().where(which))
    merged = {
        "metrics": (before.metrics if before else {}) | dict(metrics),
        "details": (before.details if before else {}) | dict(details or {}),
    }
    insert = evaluations.insert().values(checkpoint_id=saved.id, name=name, time=tx.now)
    tx.execute(insert.values(**merged, error=error, copied=before.copied if before else None))
    if metrics:
        checkpoints.add_results(tx, row, metrics)


def of(tx: Tx, checkpoint_id: str) -> list[Evaluation]:
    """A checkpoint's evaluations, followed by those that a watcher is working on."""
    query = sa.select(evaluations).where(evaluations.c.checkpoint_id == checkpoint_id)
    ended = [
        Evaluation(
            r.name, "failed" if r.error else "done", moment(r.time), r.metrics, r.details, r.error
        )
        for r in tx.rows(query.order_by(evaluations.c.time))
    ]
    claims = holds.live(tx, "claim", checkpoint_id)
    return ended + [
        Evaluation(c.note or "", "running", moment(tx.now), {}, {}, None) for c in claims
    ]


def unscored(tx: Tx, run_id: int, name: str) -> list[str]:
    """The run's checkpoints that have no result or failure of that name, oldest first."""
    c = tables.checkpoints.c
    scored = sa.exists().where(evaluations.c.checkpoint_id == c.id, evaluations.c.name == name)
    query = sa.select(c.id).where(c.run_id == run_id, c.file.is_(None), ~c.trashed, ~scored)
    return tx.scalars(query.order_by(c.rank, c.step, c.generation))


def awaited(tx: Tx) -> set[str]:
    """The ids of the checkpoints that a live watcher has yet to score."""
    watched = {(int(each.subject), each.note or "") for each in holds.live(tx, "watcher")}
    return {each for run_id, name in watched for each in unscored(tx, run_id, name)}
