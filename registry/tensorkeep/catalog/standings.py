"""Where each run stands by a metric: by the line that its chart shows, and by its results."""

import math

import sqlalchemy as sa

from tensorkeep.catalog import digests, points
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import OUTSIDE_TRASH, GoneError, update, where as runs_where, within
from tensorkeep.catalog.scores import IN_ORDER
from tensorkeep.catalog.tables import journal, runs, scores, series
from tensorkeep.records import Standing
from tensorkeep.refs import Target

_s = series.c
_UNSETTLED = sa.and_(_s.tangled, _s.line.is_(None))
_IN_JOURNAL = runs.c.id.in_(sa.select(journal.c.run_id))
_RESULTS = scores.join(runs, sa.and_(runs.c.id == scores.c.run_id, scores.c.result == sa.true()))


def of(
    tx: Tx, target: Target | None, metric: str, *, finished: bool = False
) -> dict[int, Standing]:
    """By id, for the runs outside the trash that have the metric; or only for the `finished`."""
    chosen = [within(target), OUTSIDE_TRASH, *([runs.c.status == "finished"] if finished else [])]
    unsettled = sa.or_(_UNSETTLED, _IN_JOURNAL)
    logged = sa.select(_s.run_id, _s.last, _s.lowest, _s.highest, _s.line, unsettled).join(runs)
    found = {
        run_id: _line(tx, run_id, metric) if stale else Standing(*line or (float(last), low, high))
        for run_id, last, low, high, line, stale in tx.rows(
            logged.where(_s.metric == metric, *chosen)
        )
    }
    recorded = sa.select(scores.c.run_id, scores.c.value).select_from(_RESULTS)
    recorded = recorded.where(scores.c.metric == metric, *chosen).order_by(*IN_ORDER)
    for run_id, value in reversed(tx.rows(recorded)):
        found[run_id] = _with_result(found.get(run_id, Standing()), value)
    return found


def _with_result(standing: Standing, value: float) -> Standing:
    """Count in a result, which is the last value only if there is no other."""
    last, low, high = standing
    known = [x for x in (low, high, value) if x is not None and math.isfinite(x)]
    extremes = min(known, default=None), max(known, default=None)
    return Standing(value if last is None else last, *extremes)


def by_key(tx: Tx, target: Target | None, metric: str) -> dict[str, Standing]:
    found = of(tx, target, metric)
    keys = tx.rows(sa.select(runs.c.id, runs.c.key).where(within(target)))
    return {key: found[run_id] for run_id, key in keys if run_id in found}


def names(tx: Tx, target: Target | None) -> set[str]:
    logged = sa.select(_s.metric).join(runs).where(within(target), OUTSIDE_TRASH)
    recorded = sa.select(scores.c.metric).select_from(_RESULTS).where(within(target), OUTSIDE_TRASH)
    return set(tx.scalars(sa.union(logged, recorded)))


def _line(tx: Tx, run_id: int, metric: str) -> Standing:
    from tensorkeep.metrics.series import assemble

    line = assemble(points.read(tx, run_id, metric))
    if not len(line):
        return Standing()
    whole = line.summary()
    return Standing(whole.last, whole.min, whole.max) if whole.count else Standing(whole.last)


def unsettled(tx: Tx) -> list[int]:
    """The runs, but for those that train, whose metrics a listing would have to work out."""
    tangled = sa.exists().where(_s.run_id == runs.c.id, _UNSETTLED)
    found = runs_where(tx, runs.c.digest.is_(None) | tangled | _IN_JOURNAL)
    return [run.id for run in found if run.status != "running"]


def settle(tx: Tx, run_id: int) -> None:
    """Work out the run's digest and its lines, and store them until it logs again."""
    try:
        points.fold(tx, run_id)
    except GoneError:
        return
    update(tx, run_id, digest=digests.of(tx, [run_id])[run_id].to_bytes())
    for metric in tx.scalars(sa.select(_s.metric).where(_s.run_id == run_id, _UNSETTLED)):
        theirs = series.update().where(_s.run_id == run_id, _s.metric == metric)
        tx.execute(theirs.values(line=tuple(_line(tx, run_id, metric))))
