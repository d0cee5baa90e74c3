"""What MLflow has not heard yet, and what the catalog notes of the things that it has."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import messages, runs, tables
from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.points import POINT
from tensorkeep.catalog.tables import attempts, checkpoints, chunks, outbox


class Message(NamedTuple):
    id: int
    kind: messages.Kind
    checkpoint_id: str | None
    time: float
    payload: dict[str, Any]


class Unsent(NamedTuple):
    """The last points of a chunk, which had `through` points when they were read."""

    metric: str
    segment: int
    number: int
    through: int
    points: list[tuple[int, float, float]]


class Twin(NamedTuple):
    """A run's counterpart in MLflow. The defaults are those of a run that has none yet."""

    id: str | None = None
    borrowed: bool = False
    """The caller started it, and is the one to end it."""
    uri: str | None = None
    """None for the registry's own MLflow."""
    earlier: tuple[str, ...] = ()
    """Other MLflows that know of checkpoints of this run."""
    running: bool = False


class Start(NamedTuple):
    number: int
    config: dict[Any, Any]
    previous_config: dict[Any, Any] | None
    environment: dict[str, Any]


def size(tx: Tx) -> int:
    """Messages and points."""
    points = tx.scalar(sa.select(sa.func.sum(chunks.c.unsent)).where(chunks.c.unsent > 0))
    return int(tx.scalar(sa.select(sa.func.count()).select_from(outbox)) + (points or 0))


def waiting_runs(tx: Tx, kind: messages.Kind | None = None) -> list[int]:
    if kind:
        return tx.scalars(sa.select(outbox.c.run_id).where(outbox.c.kind == kind).distinct())
    with_points = sa.select(chunks.c.run_id).where(chunks.c.unsent > 0)
    return sorted(tx.scalars(sa.union(sa.select(outbox.c.run_id), with_points)))


def next_messages(tx: Tx, run_id: int, limit: int) -> list[Message]:
    query = sa.select(*(outbox.c[name] for name in Message._fields))
    rows = tx.rows(query.where(outbox.c.run_id == run_id).order_by(outbox.c.id).limit(limit))
    return [Message(*row) for row in rows]


def drop(tx: Tx, message: Message) -> None:
    tx.execute(outbox.delete().where(outbox.c.id == message.id))


def next_points(tx: Tx, run_id: int, limit: int) -> list[Unsent]:
    """Whole chunks' worth, until there are `limit` points or no more."""
    c = chunks.c
    query = sa.select(c.metric, c.segment_id, c.number, c["count"], c.unsent, c.points)
    query = query.where(c.run_id == run_id, c.unsent > 0).order_by(c.segment_id, c.number, c.metric)
    found: list[Unsent] = []
    while limit > 0 and (rows := tx.rows(query.offset(len(found)).limit(32))):
        for metric, segment, number, count, unsent, packed in rows:
            points = list(POINT.iter_unpack(packed[-unsent * POINT.size :]))
            found.append(Unsent(metric, segment, number, count, points))
            if (limit := limit - unsent) <= 0:
                break
    return found


def note_sent(tx: Tx, run_id: int, sent: Iterable[Unsent]) -> None:
    """Safe while the chunks grow, and safe to repeat."""
    c = chunks.c
    for each in sent:
        left = c["count"] - each.through
        which = (c.metric == each.metric, c.segment_id == each.segment, c.number == each.number)
        update = chunks.update().where(c.run_id == run_id, *which, c.unsent > left)
        tx.execute(update.values(unsent=left))


def logged_at(tx: Tx, run_id: int, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
    """When each of these values was last logged for that step, if it was."""
    times = {}
    for metric, value in metrics.items():
        start = POINT.pack(step, value, 0)[:-8]
        query = sa.select(chunks.c.points).where(
            chunks.c.run_id == run_id, chunks.c.metric == metric
        )
        query = query.order_by(chunks.c.segment_id.desc(), chunks.c.number.desc())
        offset = 0
        while metric not in times and (page := tx.scalars(query.offset(offset).limit(32))):
            offset += len(page)
            for packed in reversed(page):
                if (at := packed.rfind(start)) >= 0 and at % POINT.size == 0:
                    times[metric] = POINT.unpack_from(packed, at)[2]
    return times


def recorded_later(tx: Tx, checkpoint_id: str) -> set[str]:
    """The checkpoint's metrics that have messages of their own."""
    theirs = (outbox.c.checkpoint_id == checkpoint_id, outbox.c.kind == "recorded")
    payloads = tx.scalars(sa.select(outbox.c.payload).where(*theirs))
    return {metric for payload in payloads for metric in payload["metrics"]}


def start(tx: Tx, run_id: int, attempt: int | None) -> Start:
    """That attempt, or the latest."""
    theirs = [attempts.c.run_id == run_id, *([attempts.c.id <= attempt] if attempt else [])]
    rows = tx.rows(sa.select(attempts).where(*theirs).order_by(attempts.c.id.desc()).limit(2))
    if not rows:
        return Start(1, runs.config_and_signature(tx, run_id)[0], None, {})
    number = tx.scalar(sa.select(sa.func.count()).select_from(attempts).where(*theirs))
    return Start(number, rows[0].config, rows[1].config if rows[1:] else None, rows[0].environment)


def twin(tx: Tx, run_id: int) -> Twin:
    state = tx.scalar(sa.select(tables.runs.c.mlflow_state).where(tables.runs.c.id == run_id))
    return Twin(**state or {})


def set_twin(tx: Tx, run_id: int, value: Twin) -> None:
    runs.update(tx, run_id, mlflow_run_id=value.id, mlflow_state=value._asdict())


def destination(tx: Tx, run_id: int) -> str | None:
    """Where the run's next things go, if not to the registry's own MLflow."""
    starts = sa.select(outbox.c.payload).where(
        outbox.c.run_id == run_id, outbox.c.kind == "started"
    )
    active = [p["active"] for p in tx.scalars(starts.order_by(outbox.c.id)) if p["active"]]
    return str(active[-1][0]) if active else twin(tx, run_id).uri


def other_mlflows(tx: Tx, checkpoint_ids: Collection[str]) -> dict[str, list[str]]:
    """The checkpoints that were mirrored into a caller's run in another MLflow, by its URI."""
    found: dict[str, list[str]] = {}
    query = sa.select(checkpoints.c.id, tables.runs.c.mlflow_state).join(tables.runs)
    for batch in batches(checkpoint_ids):
        for checkpoint_id, state in tx.rows(query.where(checkpoints.c.id.in_(batch))):
            each = Twin(**state or {})
            for uri in filter(None, {each.uri, *each.earlier}):
                found.setdefault(uri, []).append(checkpoint_id)
    return found


def end_lost_runs(tx: Tx) -> None:
    """A killed process leaves no last message, so MLflow would show its run as running."""
    query = sa.select(tables.runs.c.id).where(tables.runs.c.status == "running")
    for run_id in tx.scalars(query):
        run = runs.by_id(tx, run_id)
        if run.status == "lost":
            theirs = sa.select(outbox.c.kind).where(outbox.c.run_id == run_id)
            marks = theirs.where(outbox.c.kind.in_(["started", "ended"]))
            last = tx.scalar(marks.order_by(outbox.c.id.desc()).limit(1))
            if last == "started" or (last is None and twin(tx, run_id).running):
                messages.leave(tx, run_id, "ended", status="lost", at=run.updated)


def expose(tx: Tx, checkpoint_id: str, **values: str) -> bool:
    """Void what retention has heard from MLflow about it. False if the checkpoint is gone."""
    tx.advance()  # A restored backup that had forgotten this would remove it without asking.
    update = checkpoints.update().where(checkpoints.c.id == checkpoint_id)
    return tx.execute(update.values(mirrored=checkpoints.c.mirrored + 1, **values)) > 0


def model_ids(tx: Tx, checkpoint_ids: Collection[str]) -> dict[str, str]:
    """The logged model of each checkpoint that has one."""
    c = checkpoints.c
    query = sa.select(c.id, c.mlflow_model_id).where(c.mlflow_model_id.is_not(None))
    return {
        checkpoint_id: model_id
        for batch in batches(checkpoint_ids)
        for checkpoint_id, model_id in tx.rows(query.where(c.id.in_(batch)))
    }


def owner_of_model(tx: Tx, model_id: str) -> str | None:
    query = sa.select(checkpoints.c.id).where(checkpoints.c.mlflow_model_id == model_id)
    found: str | None = tx.scalar(query)
    return found
