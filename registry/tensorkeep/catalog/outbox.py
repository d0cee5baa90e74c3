"""Reading what waits to be sent to MLflow, and the catalog's notes on what has been sent."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import journal, messages, points, runs, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import attempts, checkpoints, chunks, outbox
from tensorkeep.metrics.chunks import POINT, Chunk

_j = tables.journal.c


class Message(NamedTuple):
    id: int
    kind: messages.Kind
    checkpoint_id: str | None
    time: float
    payload: dict[str, Any]


class Unsent(NamedTuple):
    """Points that MLflow lacks: parts of chunks, and after those the flushes of the journal."""

    stored: list[Chunk]
    flushes: dict[int, list[Chunk]]

    @property
    def parts(self) -> list[Chunk]:
        return [*chain(self.stored, *self.flushes.values())]


class MlflowRun(NamedTuple):
    """A run's counterpart in MLflow. The defaults are those of a run that has none yet.

    The names of the fields are stored, as the keys of the column `mlflow_state`.
    """

    id: str | None = None
    borrowed: bool = False
    """Whether it was the caller's active run, which the caller is to end."""
    uri: str | None = None
    """None for the main MLflow, which the registry mirrors to."""
    earlier: tuple[str, ...] = ()
    """Other MLflows that know of checkpoints of this run."""
    running: bool = False
    registries: tuple[str, ...] = ()
    """Model Registries separate from their tracking server, which may hold versions of this run."""

    @property
    def elsewhere(self) -> frozenset[str]:
        """The URIs that must be asked about its checkpoints, besides the main MLflow."""
        return frozenset(filter(None, (self.uri, *self.earlier, *self.registries)))


class MlflowCheckpoint(NamedTuple):
    """What the catalog knows of a checkpoint in MLflow."""

    run_id: int
    run: MlflowRun
    mirrored: int
    model_id: str | None
    registered: str | None


class Start(NamedTuple):
    """What an attempt of a run began with. The first has the `number` 1."""

    number: int
    config: dict[Any, Any]
    previous_config: dict[Any, Any] | None
    environment: dict[str, Any]


def size(tx: Tx) -> int:
    """The number of messages and points that wait."""
    counts = (
        sa.select(sa.func.count()).select_from(outbox),
        sa.select(sa.func.sum(chunks.c.unsent)).where(chunks.c.unsent > 0),
        sa.select(sa.func.sum(_j.points)).where(~_j.sent),
    )
    return sum(int(tx.scalar(query) or 0) for query in counts)


def waiting_runs(tx: Tx) -> list[int]:
    with_points = sa.select(chunks.c.run_id).where(chunks.c.unsent > 0)
    with_flushes = sa.select(_j.run_id).where(~_j.sent)
    return sorted(tx.scalars(sa.union(sa.select(outbox.c.run_id), with_points, with_flushes)))


def next_messages(tx: Tx, run_id: int, limit: int) -> list[Message]:
    query = sa.select(*(outbox.c[name] for name in Message._fields))
    rows = tx.rows(query.where(outbox.c.run_id == run_id).order_by(outbox.c.id).limit(limit))
    return [Message(*row) for row in rows]


def drop(tx: Tx, message: Message) -> None:
    tx.execute(outbox.delete().where(outbox.c.id == message.id))


def next_points(tx: Tx, run_id: int, limit: int) -> Unsent:
    """The run's oldest unsent points, in whole rows, until there are `limit` or no more."""
    c = chunks.c
    query = sa.select(c.metric, c.segment_id, c.number, c["count"], c.unsent, c.points)
    query = query.where(c.run_id == run_id, c.unsent > 0).order_by(c.segment_id, c.number, c.metric)
    found = Unsent([], {})
    while rows := tx.rows(query.offset(len(found.stored)).limit(32)):
        for metric, segment, number, total, unsent, packed in rows:
            last = packed[-unsent * POINT.size :]
            found.stored.append(Chunk(metric, segment, number, last, total - unsent))
            if (limit := limit - unsent) <= 0:
                return found
    for flush in journal.flushes(tx, run_id, ~_j.sent):
        parts = found.flushes[flush.id] = [*flush.chunks()]
        if (limit := limit - sum(part.end - part.start for part in parts)) <= 0:
            break
    return found


def note_sent(tx: Tx, run_id: int, sent: Unsent) -> None:
    """Record that MLflow has these points, wherever they are by now."""
    # The run's row first, as whoever moves points takes it, or the two could deadlock.
    runs.update(tx, run_id, updated=tables.runs.c.updated)
    folded = (parts for flush, parts in sent.flushes.items() if not journal.note_sent(tx, flush))
    points.note_sent(tx, run_id, chain(sent.stored, *folded))


def logged_at(tx: Tx, run_id: int, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
    """When each of these values was last logged for that step, if it was."""
    c, times = chunks.c, {}
    latest = defaultdict(list)
    for part in reversed(journal.parts(tx, run_id)) if metrics else ():
        latest[part.metric].append(part.points)
    for metric, value in metrics.items():
        start = POINT.pack(step, value, 0)[:-8]
        query = sa.select(c.points).where(c.run_id == run_id, c.metric == metric)
        query = query.order_by(c.segment_id.desc(), c.number.desc())
        pages = takewhile(bool, (tx.scalars(query.offset(at).limit(32)) for at in count(0, 32)))
        for packed in chain(latest[metric], chain.from_iterable(pages)):
            if (at := packed.rfind(start)) >= 0 and at % POINT.size == 0:
                times[metric] = POINT.unpack_from(packed, at)[2]
                break
    return times


def recorded_later(tx: Tx, checkpoint_id: str) -> set[str]:
    """The checkpoint's metrics that have messages of their own."""
    theirs = (outbox.c.checkpoint_id == checkpoint_id, outbox.c.kind == "recorded")
    payloads = tx.scalars(sa.select(outbox.c.payload).where(*theirs))
    return {metric for payload in payloads for metric in payload["metrics"]}


def start(tx: Tx, run_id: int, attempt: int | None) -> Start:
    """What that attempt began with; for None, the latest attempt."""
    theirs = [attempts.c.run_id == run_id, *([attempts.c.id <= attempt] if attempt else [])]
    rows = tx.rows(sa.select(attempts).where(*theirs).order_by(attempts.c.id.desc()).limit(2))
    if not rows:
        return Start(1, runs.config_and_signature(tx, run_id)[0], None, {})
    number = tx.scalar(sa.select(sa.func.count()).select_from(attempts).where(*theirs))
    return Start(number, rows[0].config, rows[1].config if rows[1:] else None, rows[0].environment)


def mlflow_run(tx: Tx, run_id: int) -> MlflowRun:
    state = tx.scalar(sa.select(tables.runs.c.mlflow_state).where(tables.runs.c.id == run_id))
    return MlflowRun(**state or {})


def mlflow_runs(tx: Tx) -> dict[int, MlflowRun]:
    c = tables.runs.c
    rows = tx.rows(sa.select(c.id, c.mlflow_state).where(c.mlflow_state.is_not(None)))
    return {run_id: MlflowRun(**state) for run_id, state in rows}


def set_mlflow_run(tx: Tx, run_id: int, value: MlflowRun) -> None:
    state = value._asdict()
    if not value.registries:
        del state["registries"]  # Earlier releases refuse a field that they do not know.
    runs.update(tx, run_id, mlflow_run_id=value.id, mlflow_state=state)


def take_leave(tx: Tx, run_id: int) -> None:
    """Replace the messages of a run that is being freed by one, if MLflow knows of the run."""
    theirs = outbox.c.run_id == run_id
    freed = tx.scalars(sa.select(outbox.c.payload).where(theirs, outbox.c.kind == "freed"))
    tx.execute(outbox.delete().where(theirs))
    report_gone(tx, run_id, mlflow_run(tx, run_id), [each["model_id"] for each in freed])


def report_gone(tx: Tx, run_id: int, run: MlflowRun, models: Collection[str] = ()) -> None:
    if run.id:
        messages.leave(tx, run_id, "gone", run=run._asdict(), models=list(models))


def former_projects(tx: Tx, run_id: int) -> set[str]:
    former = tx.scalar(sa.select(tables.runs.c.former).where(tables.runs.c.id == run_id))
    return {name.partition("/")[0] for name in former or ()}


def is_anothers(tx: Tx, mlflow_run_id: str, key: str | None, run_id: int) -> bool:
    """Whether that MLflow run, tagged with `key`, mirrors another run or one just freed."""
    c = tables.runs.c
    theirs = sa.or_(c.mlflow_run_id == mlflow_run_id, c.key == (key or ""))
    if tx.first(sa.select(c.id).where(theirs, c.id != run_id)):
        return True
    gone = tx.scalars(sa.select(outbox.c.payload).where(outbox.c.kind == "gone"))
    return any(each["run"]["id"] == mlflow_run_id for each in gone)


def add_registry(tx: Tx, run_id: int, uri: str) -> None:
    """Note a separate Model Registry on the run. Call it inside the gate."""
    before = mlflow_run(tx, run_id)
    if uri not in before.registries:
        tx.advance()  # A restored backup that had forgotten this would not ask there.
        set_mlflow_run(tx, run_id, before._replace(registries=(*before.registries, uri)))


def destination(tx: Tx, run_id: int) -> str | None:
    """The MLflow that the run's backlog goes to; None for the main one."""
    theirs = (outbox.c.run_id == run_id, outbox.c.kind.in_(["started", "gone"]))
    for payload in tx.scalars(sa.select(outbox.c.payload).where(*theirs).order_by(-outbox.c.id)):
        if "run" in payload:
            return MlflowRun(**payload["run"]).uri
        if payload["active"]:
            return str(payload["active"][0])
    return mlflow_run(tx, run_id).uri


def mlflow_checkpoints(tx: Tx, checkpoint_ids: Collection[str]) -> dict[str, MlflowCheckpoint]:
    c = checkpoints.c
    query = sa.select(c.id, c.run_id, c.mirrored, c.mlflow_model_id, c.registered)
    rows = list(tx.among(query, c.id, checkpoint_ids))
    theirs = {run_id: mlflow_run(tx, run_id) for run_id in {row.run_id for row in rows}}
    return {each: MlflowCheckpoint(run_id, theirs[run_id], *rest) for each, run_id, *rest in rows}


def mirrored_ids(tx: Tx) -> list[str]:
    """The checkpoints that MLflow may know of."""
    return tx.scalars(sa.select(checkpoints.c.id).where(checkpoints.c.mirrored > 0))


def forget_versions(tx: Tx) -> None:
    known = checkpoints.c.registered.is_not(None)
    tx.execute(checkpoints.update().where(known).values(registered=None))


def end_lost_runs(tx: Tx) -> None:
    """Leave an "ended" message for each killed run, which MLflow would show as running."""
    query = sa.select(tables.runs.c.id).where(tables.runs.c.status == "running", runs.OUTSIDE_TRASH)
    for run_id in tx.scalars(query):
        run = runs.by_id(tx, run_id)
        if run.status == "lost":
            theirs = sa.select(outbox.c.kind).where(outbox.c.run_id == run_id)
            marks = theirs.where(outbox.c.kind.in_(["started", "ended"]))
            last = tx.scalar(marks.order_by(outbox.c.id.desc()).limit(1))
            if last == "started" or (last is None and mlflow_run(tx, run_id).running):
                messages.leave(tx, run_id, "ended", status="lost", at=run.updated)


def mark_mirrored(tx: Tx, checkpoint_id: str, **values: str | None) -> bool:
    """Note that MLflow may know more of a checkpoint. False if the checkpoint is gone.

    This raises its `mirrored` count, so retention must ask MLflow again before it removes it.
    `values` are other columns to set.
    """
    tx.advance()  # A restored backup that had forgotten this would remove it without asking.
    update = checkpoints.update().where(checkpoints.c.id == checkpoint_id)
    return tx.execute(update.values(mirrored=checkpoints.c.mirrored + 1, **values)) > 0


def model_id(tx: Tx, checkpoint_id: str) -> str | None:
    """The id of the checkpoint's logged model, if it has one."""
    query = sa.select(checkpoints.c.mlflow_model_id).where(checkpoints.c.id == checkpoint_id)
    found: str | None = tx.scalar(query)
    return found


def owner_of_model(tx: Tx, model_id: str) -> str | None:
    query = sa.select(checkpoints.c.id).where(checkpoints.c.mlflow_model_id == model_id)
    found: str | None = tx.scalar(query)
    return found
