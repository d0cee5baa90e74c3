"""Who holds which blobs, for working out space."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import within
from tensorkeep.catalog.tables import blobs, checkpoints, refs, runs
from tensorkeep.refs import Target

_c = checkpoints.c
_LIVE = sa.and_(~_c.trashed, ~sa.and_(refs.c.optimizer, _c.slimmed))
_OWNER = refs.c.checkpoint_id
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


def holdings(tx: Tx, target: Target) -> Holdings:
    found = Holdings({}, {})
    query = sa.select(_c.id, refs.c.optimizer, *_SIZES).select_from(_SIZED)
    rows = tx.rows(query.where(within(target), _LIVE))
    for checkpoint, optimizer, blob, size, base, base_size in rows:
        part = found.parts.setdefault((checkpoint, optimizer), [])
        part.append(blob)
        found.stored[blob] = size
        if base:
            part.append(base)
            found.stored[base] = base_size
    return found


def freed_by(tx: Tx, weights: Set[str], optimizers: Set[str]) -> int:
    """The stored bytes that go with the `weights` and `optimizers` of these checkpoints.

    What only the trash still needs counts as freed. It looks at their blobs alone, so it costs no
    more in a larger registry.
    """

    def leaves(checkpoint: str, optimizer: bool) -> bool:
        return checkpoint in (optimizers if optimizer else weights)

    released = Counter(
        blob
        for checkpoint, blob, optimizer in _among(tx, refs.select(), _OWNER, weights | optimizers)
        if leaves(checkpoint, optimizer)
    )
    holders = sa.select(sa.func.count()).where(refs.c.blob_id == blobs.c.id).scalar_subquery()
    is_base = sa.exists().where(_base.c.base == blobs.c.id)
    facts = sa.select(blobs.c.id, blobs.c.stored, blobs.c.base, holders, is_base)
    total, shared, bases = 0, {}, set()
    for blob, stored, base, count, has_deltas in _among(tx, facts, blobs.c.id, released):
        bases.add(base)
        if count == released[blob] and not has_deltas:
            total += stored
        else:
            shared[blob] = stored
    shared.update(_among(tx, sa.select(blobs.c.id, blobs.c.stored), blobs.c.id, bases - {None}))
    for column in (blobs.c.id, blobs.c.base):
        live = sa.select(column, _OWNER, refs.c.optimizer).select_from(blobs.join(refs))
        live = live.join(checkpoints).where(_LIVE)
        for blob, checkpoint, optimizer in _among(tx, live, column, shared):
            if not leaves(checkpoint, optimizer):
                shared.pop(blob, None)
    return total + sum(shared.values())


def _among(tx: Tx, query: Any, column: sa.Column[str], ids: Iterable[str]) -> Iterator[Any]:
    # With the ids sorted, each page of an index is read once.
    return tx.among(query, column, sorted(ids))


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
