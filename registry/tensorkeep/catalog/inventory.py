"""Reading a run as portable values, for a copy to compare."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from tensorkeep import portable
from tensorkeep.catalog import journal, marks, points, policies, runs, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.catalog.tables import checkpoints, chunks, segments
from tensorkeep.metrics.chunks import POINT, extended
from tensorkeep.refs import Target


def of(tx: Tx, run: RunRow) -> portable.Inventory:
    row = tx.first(sa.select(tables.runs).where(tables.runs.c.id == run.id))
    rules = policies.governing(tx, run.target)
    stretches = tx.rows(
        sa.select(segments).where(segments.c.run_id == run.id).order_by(segments.c.id)
    )
    outline = portable.PortableRun(
        status=run.status,
        created=row.created,
        updated=row.updated,
        config=row.config,
        signature=row.signature,
        attempts=attempts(tx, run.id),
        segments=[
            portable.PortableSegment(s.key, s.restored_step, s.restored_from, s.rewound_to)
            for s in stretches
        ],
        policy=rules.rules if rules and rules.target == str(run.target) else None,
        policy_set=policies.last_set(tx, run.target),
        retention=run.retention,
        annotations=row.annotations or {},
    )
    return portable.Inventory(outline, _checkpoints(tx, run.id), _extents(tx, run.id))


def locate(tx: Tx, name: Target, ids: Sequence[str]) -> portable.Whereabouts:
    """Find a run by the keys of its attempts, or after a rebuild by the ids of its checkpoints."""
    a, c = tables.attempts.c, checkpoints.c
    found = [*tx.among(sa.select(a.run_id), a.key, ids), *tx.among(sa.select(c.run_id), c.id, ids)]
    candidates = [runs.by_id(tx, run_id) for (run_id,) in dict.fromkeys(found)]
    if run := min(candidates, key=lambda each: each.target != name, default=None):
        return portable.Whereabouts(str(run.target), run.removed is not None)
    return portable.Whereabouts(None, bool(marks.freed(tx, map(marks.of_attempt, ids))))


def attempts(tx: Tx, run_id: int) -> list[portable.PortableAttempt]:
    a = tables.attempts.c
    query = sa.select(a.key, a.started, a.config, a.environment, a.restored_step)
    rows = tx.rows(query.where(a.run_id == run_id).order_by(a.id))
    return [portable.PortableAttempt(*row) for row in rows]


def _checkpoints(tx: Tx, run_id: int) -> list[portable.PortableCheckpoint]:
    c, results = checkpoints.c, defaultdict(list)
    scores = sa.select(tables.evaluations).join(checkpoints).where(c.run_id == run_id)
    for r in tx.rows(scores.order_by(tables.evaluations.c.time)):
        result = portable.PortableResult(r.name, r.time, r.metrics, r.details, r.error)
        results[r.checkpoint_id].append(result)
    query = sa.select(checkpoints).where(c.run_id == run_id)
    return [
        portable.PortableCheckpoint(
            id=row.id,
            rank=row.rank,
            size=row.size - (row.optimizer_size if row.slimmed else 0),
            is_attachment=row.file is not None,
            metrics=row.metrics,
            results=results[row.id],
            pinned=row.pinned,
            slimmed=row.slimmed,
            trashed=row.trashed,
            registered=bool(row.registered),
        )
        for row in tx.rows(query.order_by(c.rank, c.step, c.generation))
    ]


def _extents(tx: Tx, run_id: int) -> list[portable.Extent]:
    c = chunks.c
    query = sa.select(c.segment_id, c.metric, sa.func.sum(c["count"]), sa.func.max(c.number))
    rows = tx.rows(query.where(c.run_id == run_id).group_by(c.segment_id, c.metric))
    found = {(segment, metric): (int(count), last) for segment, metric, count, last in rows}
    latest = journal.parts(tx, run_id)
    known = points.stored_at(tx, run_id, (part.place for part in latest))
    for (metric, segment, number), packed in extended(known, latest).items():
        count, last = found.get((segment, metric), (0, 0))
        new = len(packed) - len(known.get((metric, segment, number), b""))
        found[segment, metric] = count + new // POINT.size, max(last, number)
    keys = {segment: key for key, segment in segment_ids(tx, run_id).items()}
    return [portable.Extent(m, keys[s], *sizes) for (s, m), sizes in sorted(found.items())]


def segment_ids(tx: Tx, run_id: int) -> dict[str, int]:
    """The ids of the run's segments, by their keys."""
    query = sa.select(segments.c.key, segments.c.id).where(segments.c.run_id == run_id)
    return {row.key: row.id for row in tx.rows(query)}


def read_chunks(
    tx: Tx, run: RunRow, names: Iterable[portable.ChunkName]
) -> list[portable.PortableChunk]:
    """Those of the chunks that the run has."""
    ids = segment_ids(tx, run.id)
    places = {(n.metric, ids[n.segment], n.number): n for n in names if n.segment in ids}
    known = points.stored_at(tx, run.id, places)
    known |= extended(known, (part for part in journal.parts(tx, run.id) if part.place in places))
    return [portable.PortableChunk(name, known[at]) for at, name in places.items() if at in known]
