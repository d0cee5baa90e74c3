"""Logged metrics, in chunks of packed points. None of this passes the gate."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.runs import GoneError
from tensorkeep.catalog.tables import chunks, runs, segments, series
from tensorkeep.metrics.chunks import POINT, Chunk, Segment
from tensorkeep.records import Checkpoint


def begin_segment(tx: Tx, run_id: int, restored: Checkpoint | None) -> int:
    """Start a stretch of logging, at the start of an attempt or after a restore. Returns its id."""
    step, saved = (restored.step, restored.created.timestamp()) if restored else (None, None)
    insert = segments.insert().values(run_id=run_id, restored_step=step, restored_from=saved)
    return int(tx.scalar(insert.returning(segments.c.id)))


def segment_ids(tx: Tx, run_id: int) -> set[int]:
    return set(tx.scalars(sa.select(segments.c.id).where(segments.c.run_id == run_id)))


def write(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Store chunks that a training has logged. Safe to repeat."""
    _unsettle(tx, run_id, updated=tx.now)
    _note_rewinds(tx, run_id, written)
    _store(tx, run_id, written)


def store(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Store chunks that a copy has brought."""
    _unsettle(tx, run_id)
    _store(tx, run_id, written)


def _unsettle(tx: Tx, run_id: int, **values: Any) -> None:
    if not tx.execute(runs.update().where(runs.c.id == run_id).values(digest=None, **values)):
        raise GoneError


def _store(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Store chunks in order, each replacing a shorter form of itself."""
    insert = tx.upsert(chunks)
    grown = {
        "points": insert.excluded.points,
        "count": insert.excluded["count"],
        "unsent": chunks.c.unsent + insert.excluded["count"] - chunks.c["count"],
    }
    rows = [
        {"run_id": run_id, "metric": c.metric, "segment_id": c.segment, "number": c.number}
        | {"points": c.points, **dict.fromkeys(("count", "unsent"), len(c.points) // POINT.size)}
        for c in written
    ]
    # A request that timed out may still arrive, after the one that replaced it.
    longer = insert.excluded["count"] > chunks.c["count"]
    update = insert.on_conflict_do_update(
        index_elements=chunks.primary_key, set_=grown, where=longer
    )
    tx.many(update, rows)
    tangled = _tangled(tx, run_id, written)
    _summarize(tx, run_id, written)
    for batch in batches(tangled):
        tangle(tx, run_id, series.c.metric.in_(batch))


def tangle(tx: Tx, run_id: int, *which: sa.ColumnElement[bool]) -> None:
    """Note that points may have left the lines of the run's metrics."""
    stale = sa.or_(~series.c.tangled, series.c.line.is_not(None))
    theirs = series.update().where(series.c.run_id == run_id, stale, *which)
    tx.execute(theirs.values(tangled=True, line=None))


def _tangled(tx: Tx, run_id: int, written: Sequence[Chunk]) -> set[str]:
    """The metrics whose lines these chunks may not simply extend."""
    rewound = sa.select(segments.c.id).where(
        segments.c.run_id == run_id, segments.c.rewound_to.is_not(None)
    )
    if tx.first(rewound.limit(1)):
        return {chunk.metric for chunk in written}
    s = series.c
    query = sa.select(s.metric, s.tangled, s.segment_id, s.last_chunk, s.last_step)
    rows = tx.rows(query.where(s.run_id == run_id))
    ends = {row[0]: (row[2:4], row[4]) for row in rows}
    found = {row[0] for row in rows if row[1]} & {chunk.metric for chunk in written}
    for chunk in written:
        steps = [step for step, _, _ in POINT.iter_unpack(chunk.points)]
        place = chunk.segment, chunk.number
        before, last_step = ends.get(chunk.metric, (place, 0))
        # A chunk that has grown comes again whole, and its start was looked at before.
        follows = before == place or (before < place and last_step < steps[0])
        if not follows or any(a >= b for a, b in pairwise(steps)):
            found.add(chunk.metric)
        ends[chunk.metric] = place, steps[-1]
    return found


def _note_rewinds(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """A segment has rewound the run if it starts a metric before that metric's last step."""
    firsts = [chunk for chunk in written if chunk.number == 0]
    if not firsts:
        return
    known = {row.metric: row for row in tx.rows(sa.select(series).where(series.c.run_id == run_id))}
    for chunk in firsts:
        step, before = POINT.unpack_from(chunk.points)[0], known.get(chunk.metric)
        if before and before.segment_id < chunk.segment and step < before.last_step:
            unset = sa.and_(segments.c.id == chunk.segment, segments.c.rewound_to.is_(None))
            to = sa.func.coalesce(segments.c.restored_step, step)
            if tx.execute(segments.update().where(unset).values(rewound_to=to)):
                tangle(tx, run_id)


def _summarize(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Update each metric's last, lowest and highest value."""
    rows: dict[str, dict[str, Any]] = {}
    for chunk in written:
        points = list(POINT.iter_unpack(chunk.points))
        finite = [value for _, value, _ in points if math.isfinite(value)]
        if (earlier := rows.get(chunk.metric)) and earlier["lowest"] is not None:
            finite += [earlier["lowest"], earlier["highest"]]
        rows[chunk.metric] = {
            "run_id": run_id,
            "metric": chunk.metric,
            "segment_id": chunk.segment,
            "last_chunk": chunk.number,
            "last_step": points[-1][0],
            "tangled": False,
            "last": repr(points[-1][1]),
            "lowest": min(finite, default=None),
            "highest": max(finite, default=None),
        }
    insert = tx.upsert(series)
    new, old = insert.excluded, series.c
    changes = {
        **{name: new[name] for name in ("segment_id", "last_chunk", "last_step", "last")},
        "lowest": sa.case(
            (new.lowest < old.lowest, new.lowest), else_=sa.func.coalesce(old.lowest, new.lowest)
        ),
        "highest": sa.case(
            (new.highest > old.highest, new.highest),
            else_=sa.func.coalesce(old.highest, new.highest),
        ),
    }
    # A process that has lost the run may still be logging, and must not replace newer values.
    update = insert.on_conflict_do_update(
        index_elements=series.primary_key, set_=changes, where=new.segment_id >= old.segment_id
    )
    tx.many(update, list(rows.values()))


def read(tx: Tx, run_id: int, metric: str) -> list[tuple[Segment, bytes]]:
    """Every segment of the run, oldest first, with the packed points it has of this metric."""
    query = sa.select(*(segments.c[name] for name in Segment._fields))
    found = tx.rows(query.where(segments.c.run_id == run_id).order_by(segments.c.id))
    parts: dict[int, list[bytes]] = {row.id: [] for row in found}
    theirs = sa.select(chunks.c.segment_id, chunks.c.points).where(
        chunks.c.run_id == run_id, chunks.c.metric == metric
    )
    for segment, points in tx.rows(theirs.order_by(chunks.c.segment_id, chunks.c.number)):
        parts[segment].append(points)
    return [(Segment(*row), b"".join(parts[row.id])) for row in found]


def names(tx: Tx, run_id: int) -> list[str]:
    return sorted(tx.scalars(sa.select(series.c.metric).where(series.c.run_id == run_id)))
