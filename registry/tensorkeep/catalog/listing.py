"""Runs as users see them, each with its metrics and the size of its checkpoints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from tensorkeep import configs
from tensorkeep.annotations import note_of, tags_of
from tensorkeep.catalog import digests, standings
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import OUTSIDE_TRASH, status_of, within
from tensorkeep.catalog.scores import IN_ORDER
from tensorkeep.catalog.tables import attempts, checkpoints, runs, scores, segments, series
from tensorkeep.cycles import without_cycle_collection
from tensorkeep.records import RunInfo, moment
from tensorkeep.refs import Ranking, Target
from tensorkeep.search.conditions import Condition
from tensorkeep.search.select import Outline, Search

_r, _c = runs.c, checkpoints.c
_KEPT = sa.and_(~_c.trashed, _c.file.is_(None))
_LATEST_STEP = (
    sa.select(_c.step)
    .where(_c.run_id == _r.id, _KEPT)
    .order_by(_c.rank.desc(), _c.step.desc())
    .limit(1)
    .scalar_subquery()
)
_RESTARTED = sa.select(_r.id).where(
    ~sa.exists().where(
        _c.run_id == _r.id,
        _KEPT,
        _c.created
        >= sa.select(sa.func.max(attempts.c.started))
        .where(attempts.c.run_id == _r.id)
        .correlate(runs)
        .scalar_subquery(),
    ),
    sa.exists().where(
        series.c.run_id == _r.id,
        series.c.segment_id
        == sa.select(sa.func.max(segments.c.id))
        .where(segments.c.run_id == _r.id)
        .correlate(runs)
        .scalar_subquery(),
    ),
    sa.select(sa.func.count()).where(attempts.c.run_id == _r.id).scalar_subquery() > 1,
)
"""Runs that have logged since they were started again, but not yet saved."""
_SIZE = _c.size - sa.case((_c.slimmed, _c.optimizer_size), else_=0)
_SAVED = sa.select(_c.run_id, sa.func.count(), sa.func.sum(_SIZE)).where(_KEPT).group_by(_c.run_id)
_RESULTS = (
    sa.select(scores.c.run_id, scores.c.metric, scores.c.value)
    .where(scores.c.result == sa.true())
    .order_by(*IN_ORDER)
)
_DETAILS = sa.select(
    _r.id, _r.key, _r.created, _r.updated, _r.mlflow_run_id, _r.signature, _r.digest, _LATEST_STEP
)


@without_cycle_collection()
def find(
    tx: Tx, target: Target | None, where: Sequence[Condition] = (), sort: Ranking | None = None
) -> list[RunInfo]:
    """Runs outside the trash. Their configs' secrets are hidden, and from `where` too."""
    metrics = partial(standings.of, tx, target), partial(standings.names, tx, target)
    return _describe(tx, Search(_outlines(tx, target), *metrics).select(where, sort))


def _outlines(tx: Tx, target: Target | None) -> list[Outline]:
    query = sa.select(
        _r.id, _r.project, _r.name, _r.config, _r.annotations, _r.status, _r.process, _r.expires
    )
    found = []
    for row in tx.rows(query.where(within(target), OUTSIDE_TRASH).order_by(_r.id)):
        run_id, project, name, config, noted, *_ = row
        described = configs.redacted(config), tags_of(noted), note_of(noted)
        found.append(Outline(run_id, project, name, status_of(tx, row), *described))
    return found


def _describe(tx: Tx, found: Sequence[tuple[Outline, float | None]]) -> list[RunInfo]:
    """Fill in these outlines, each of which comes with its score."""
    ids = sorted(run.id for run, _ in found)

    def among(query: Any, column: sa.Column[int]) -> Iterator[Any]:
        return tx.among(query, column, ids)

    details = {row[0]: row[1:] for row in among(_DETAILS, _r.id)}
    saved = {run_id: (count, int(size)) for run_id, count, size in among(_SAVED, _c.run_id)}
    fresh = digests.of(tx, (run_id for run_id, row in details.items() if row[-2] is None))
    results: dict[int, dict[str, float]] = defaultdict(dict)
    for run_id, metric, value in among(_RESULTS, scores.c.run_id):
        results[run_id][metric] = value

    saving = (run_id for run_id, row in details.items() if row[-1] is not None)
    restarted = {run_id for (run_id,) in tx.among(_RESTARTED, _r.id, saving)}

    def info(run: Outline, score: float | None) -> RunInfo:
        key, created, updated, mlflow_run_id, signature, stored, saved_step = details[run.id]
        logged = fresh[run.id] if stored is None else digests.Digest.from_bytes(stored)
        saved_step = None if run.id in restarted else saved_step
        steps = [step for step in (logged.step, saved_step) if step is not None]
        count, size = saved.get(run.id, (0, 0))
        return RunInfo(
            project=run.project,
            name=run.name,
            status=run.status,
            created=moment(created),
            updated=moment(updated),
            config=run.config,
            last_step=max(steps) if steps else None,
            metrics=logged.last,
            lowest=logged.lowest,
            highest=logged.highest,
            checkpoints=count,
            size=size,
            mlflow_run_id=mlflow_run_id,
            signature=signature,
            tags=run.tags,
            note=run.note,
            results=dict(sorted(results[run.id].items())),
            score=score,
            id=key,
        )

    return [info(*each) for each in found]
