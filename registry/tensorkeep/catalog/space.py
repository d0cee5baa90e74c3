"""Who holds which blobs, for working out space."""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.runs import within
from tensorkeep.catalog.tables import blobs, checkpoints, refs, runs
from tensorkeep.refs import Target

_c = checkpoints.c
_LIVE = sa.and_(~_c.trashed, ~sa.and_(refs.c.optimizer, _c.slimmed))
_HELD = refs.join(checkpoints).join(runs)
_base = blobs.alias("base")
_SIZED = _HELD.join(blobs, blobs.c.id == refs.c.blob_id).outerjoin(
    _base, _base.c.id == blobs.c.base
)
_SIZES = (blobs.c.id, blobs.c.stored, _base.c.id, _base.c.stored)


class Holdings(NamedTuple):
    """What the checkpoints of a target hold, without the trash."""

    parts: dict[tuple[str, bool], list[str]]
    """By checkpoint id, and whether it is the optimizer's part: the blobs, bases included."""
    stored: dict[str, int]
    elsewhere: set[str]
    """Blobs that something outside the target needs too."""


def holdings(tx: Tx, target: Target | None, *, alone: bool = False) -> Holdings:
    """If `alone`, what lies outside the target is not looked at."""
    found = Holdings({}, {}, set())
    query = sa.select(_c.id, refs.c.optimizer, *_SIZES).select_from(_SIZED)
    for checkpoint, optimizer, blob, size, base, base_size in tx.rows(
        query.where(within(target), _LIVE)
    ):
        part = found.parts.setdefault((checkpoint, optimizer), [])
        part.append(blob)
        found.stored[blob] = size
        if base:
            part.append(base)
            found.stored[base] = base_size
    if target is not None and not alone:
        outside = sa.select(blobs.c.id, blobs.c.base).select_from(_SIZED)
        outside = outside.where(~within(target), _LIVE).distinct()
        for batch in batches(found.stored):
            for column in (blobs.c.id, blobs.c.base):
                for row in tx.rows(outside.where(column.in_(batch))):
                    found.elsewhere.update(filter(None, row))
    return found


def by_run(tx: Tx) -> Iterator[tuple[int, bool, str, int]]:
    """Run id, whether the holder is outside the trash, blob id and stored size. May repeat."""
    query = sa.select(_c.run_id, _LIVE, *_SIZES).select_from(_SIZED)
    for run_id, live, blob, size, base, base_size in tx.rows(query):
        yield run_id, bool(live), blob, size
        if base:
            yield run_id, bool(live), base, base_size


def totals(tx: Tx) -> dict[int, tuple[int, int]]:
    """By run id: the number of checkpoints, and the bytes that they and attached samples have."""
    size = _c.size - sa.case((_c.slimmed, _c.optimizer_size), else_=0)
    query = sa.select(_c.run_id, sa.func.count() - sa.func.count(_c.file), sa.func.sum(size))
    rows = tx.rows(query.where(~_c.trashed).group_by(_c.run_id))
    return {run_id: (count, int(total)) for run_id, count, total in rows}
