"""Logged metrics, in chunks of packed points. None of this passes the gate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress, pairwise
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog import digests, journal
from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.runs import GoneError
from tensorkeep.catalog.tables import chunks, runs, segments, series
from tensorkeep.metrics.chunks import CHUNK_POINTS, POINT, Chunk, Place, Segment, extended
from tensorkeep.records import Checkpoint

_WIDE = 32
"""The chunks in a flush from which it goes to the journal."""


def begin_segment(tx: Tx, run_id: int, restored: Checkpoint | None) -> int:
    """Start a stretch of logging, at the start of an attempt or after a restore. Returns its id."""
    step, saved = (restored.step, restored.created.timestamp()) if restored else (None, None)
    insert = segments.insert().values(run_id=run_id, restored_step=step, restored_from=saved)
    return int(tx.scalar(insert.returning(segments.c.id)))


def segment_ids(tx: Tx, run_id: int) -> set[int]:
    return set(tx.scalars(sa.select(segments.c.id).where(segments.c.run_id == run_id)))


def write(tx: Tx, run_id: int, parts: Sequence[Chunk]) -> None:
    """Store what a training has logged. Safe to repeat."""
    _update(tx, run_id, updated=tx.now)
    if not _journaled(tx, run_id, parts):
        fold(tx, run_id)
        written = _whole(tx, run_id, parts)
        _note_rewinds(tx, run_id, written)
        _store(tx, run_id, written)


def store(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Store whole chunks that a copy has brought."""
    fold(tx, run_id)
    _store(tx, run_id, written)


def _update(tx: Tx, run_id: int, **values: Any) -> None:
    """Whoever writes points takes the run's row first, and so has them to itself."""
    if not tx.execute(runs.update().where(runs.c.id == run_id).values(**values)):
        raise GoneError


def _journaled(tx: Tx, run_id: int, parts: Sequence[Chunk]) -> bool:
    """Put them in the journal, if that pays and they only carry on the newest segment's metrics."""
    flushes, points = journal.size(tx, run_id)
    if not (flushes or len(parts) >= _WIDE) or flushes >= CHUNK_POINTS:
        return False
    newest = tx.scalar(sa.select(sa.func.max(segments.c.id)).where(segments.c.run_id == run_id))
    if not parts or any(p.segment != newest or not (p.number or p.start) for p in parts):
        return False
    stored = tx.scalar(sa.select(runs.c.digest).where(runs.c.id == run_id))
    before = digests.Digest.from_bytes(stored) if stored else digests.of(tx, [run_id])[run_id]
    after = before.after(parts)
    if len(after.last) > len(before.last) or points >= CHUNK_POINTS * len(before.last):
        return False
    if (after.step or 0) < (before.step or 0):
        return False  # Only the metrics' own rows tell which of them is furthest now.
    journal.append(tx, run_id, parts)
    _update(tx, run_id, digest=after.to_bytes())
    return True


def fold(tx: Tx, run_id: int) -> None:
    """Move the run's journal into its chunks, and drop its digest."""
    _update(tx, run_id, digest=None)
    if flushes := journal.flushes(tx, run_id):
        parts = [[*flush.chunks()] for flush in flushes]
        _store(tx, run_id, _whole(tx, run_id, [*chain.from_iterable(parts)]))
        sent = chain.from_iterable(compress(parts, (flush.sent for flush in flushes)))
        note_sent(tx, run_id, sent)
        journal.clear(tx, run_id)


def stored_at(tx: Tx, run_id: int, places: Iterable[Place]) -> dict[Place, bytes]:
    """The points of those of the chunks that are stored, without the journal's."""
    c, metrics = chunks.c, defaultdict(set)
    for metric, segment, number in places:
        metrics[segment, number].add(metric)
    found = {}
    for (segment, number), names in metrics.items():
        alike = c.run_id == run_id, c.segment_id == segment, c.number == number
        for metric, points in tx.among(
            sa.select(c.metric, c.points).where(*alike), c.metric, names
        ):
            found[metric, segment, number] = points
    return found


def _whole(tx: Tx, run_id: int, parts: Sequence[Chunk]) -> list[Chunk]:
    known = stored_at(tx, run_id, (part.place for part in parts))
    return [Chunk(*place, points) for place, points in extended(known, parts).items()]


def note_sent(tx: Tx, run_id: int, sent: Iterable[Chunk]) -> None:
    """MLflow has these parts and all before them. Safe while chunks grow, and safe to repeat."""
    c = chunks.c
    # A catalog restored under a live trainer lacks points, so a part may end past its chunk.
    end = sa.bindparam("end", type_=sa.Integer)
    left = sa.case((c["count"] > end, c["count"] - end), else_=0)
    which = (column == sa.bindparam(f"its_{column.name}") for column in chunks.primary_key)
    rows = [
        {"its_run_id": run_id, "its_metric": metric, "its_segment_id": segment}
        | {"its_number": number, "end": end}
        for (metric, segment, number), end in {part.place: part.end for part in sent}.items()
    ]
    tx.many(chunks.update().where(*which, c.unsent > left).values(unsent=left), rows)


def _store(tx: Tx, run_id: int, written: Sequence[Chunk]) -> None:
    """Store whole chunks in order, each replacing a shorter form of itself."""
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
    c = chunks.c
    theirs = sa.select(c.segment_id, c.number, c.points).where(
        c.run_id == run_id, c.metric == metric
    )
    # The journal first: outside a `read` transaction, it may join the chunks between the two.
    latest = journal.parts(tx, run_id, metric)
    known = {(metric, segment, number): points for segment, number, points in tx.rows(theirs)}
    known |= extended(known, latest)
    for place in sorted(known):
        parts[place[1]].append(known[place])
    return [(Segment(*row), b"".join(parts[row.id])) for row in found]
