"""Checkpoints' metrics as rows, by which a whole project is ranked without reading each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.runs import within
from tensorkeep.catalog.tables import checkpoints, runs, scores
from tensorkeep.refs import Ranking, Target

_s = scores.c
_LIVE = scores.join(checkpoints, checkpoints.c.id == _s.checkpoint_id).join(runs)
IN_ORDER = _s.step, _s.time
"""The order of a run's results. An evaluator may well get to an early checkpoint last."""


def put(
    tx: Tx,
    run_id: int,
    checkpoint_id: str,
    step: int,
    metrics: Mapping[str, float],
    time: float,
    *,
    result: bool,
) -> None:
    """Add values, or replace them. `result` says that they are not among the logged points."""
    for batch in batches(name for name, value in metrics.items() if math.isnan(value) and result):
        tx.execute(scores.delete().where(_s.checkpoint_id == checkpoint_id, _s.metric.in_(batch)))
    common = {"checkpoint_id": checkpoint_id, "run_id": run_id, "step": step}
    common |= {"time": time, "result": result}
    rows = [
        common | {"metric": name, "value": x} for name, x in metrics.items() if not math.isnan(x)
    ]
    if result:
        insert = tx.upsert(scores)
        changes = {name: insert.excluded[name] for name in ("value", "time", "result")}
        tx.many(insert.on_conflict_do_update(index_elements=scores.primary_key, set_=changes), rows)
    else:
        tx.many(scores.insert(), rows)  # An upsert is compiled anew each time, and this is a save.


def release(tx: Tx, checkpoint_ids: Iterable[str]) -> None:
    """These checkpoints are gone. Their results stay, for their runs to be ranked by."""
    for batch in batches(checkpoint_ids):
        tx.execute(scores.delete().where(_s.checkpoint_id.in_(batch), ~_s.result))


def results(tx: Tx, run_id: int) -> dict[str, list[tuple[int, float, float]]]:
    """The step, value and time of each of a run's results, by metric."""
    query = sa.select(_s.metric, _s.step, _s.value, _s.time).order_by(_s.metric, *IN_ORDER)
    found = defaultdict(list)
    for metric, *point in tx.rows(query.where(_s.result == sa.true(), _s.run_id == run_id)):
        found[metric].append(tuple(point))
    return dict(found)


def best(tx: Tx, target: Target, ranking: Ranking) -> str | None:
    """The id of the best checkpoint outside the trash. On a tie, that of the earlier."""
    lowest, generation = ranking.direction == "min", checkpoints.c.generation
    query = sa.select(_s.value if lowest else -_s.value, generation, _s.checkpoint_id)
    query = query.select_from(_LIVE).where(_s.metric == ranking.metric, ~checkpoints.c.trashed)
    query = query.where(within(target)).order_by(
        _s.value if lowest else _s.value.desc(), generation
    )
    # The index has results apart from the others, so each kind has a best.
    found = [
        row for kind in (True, False) for row in tx.rows(query.where(_s.result == kind).limit(1))
    ]
    return str(min(map(tuple, found))[2]) if found else None


def names(tx: Tx, target: Target) -> list[str]:
    """The metrics that its checkpoints outside the trash have."""
    query = sa.select(_s.metric).select_from(_LIVE).where(within(target), ~checkpoints.c.trashed)
    return tx.scalars(query.distinct())
