"""Where blobs lie, which of them are still needed, and which files may go."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import blobs, checkpoints, condemned, job_pins, packs, refs, runs
from tensorkeep.store.packs import Blob, Pack

_LOCATION = sa.select(*(column for column in blobs.c if column.name != "damaged"))
_COLUMNS = blobs.c.keys()
_deltas = blobs.alias("deltas")
_IS_BASE = sa.exists().where(_deltas.c.base == blobs.c.id)


class PackUse(NamedTuple):
    """A pack, with the bytes of its blobs that are still needed (`live`) and of the others."""

    name: str
    size: int
    live: int
    dead: int
    verified: float
    bad_index: bool


def _row(blob: Blob) -> dict[str, Any]:
    return dict(zip(_COLUMNS, (*blob, False), strict=True))


_BY_IDS = _LOCATION.where(blobs.c.id.in_(sa.bindparam("ids", expanding=True)))


def find(tx: Tx, ids: Iterable[str], *conditions: Any) -> dict[str, Blob]:
    if not tx.sqlite:
        return {r.id: Blob(*r) for r in tx.among(_LOCATION.where(*conditions), blobs.c.id, ids)}
    query = _BY_IDS.where(*conditions) if conditions else _BY_IDS
    return {row.id: Blob(*row) for batch in batches(ids) for row in tx.rows(query, ids=batch)}


def locate(tx: Tx, ids: Iterable[str]) -> dict[str, Blob]:
    """Where these blobs and their bases lie."""
    found = find(tx, ids)
    return found | find(tx, {blob.base for blob in found.values() if blob.base})


def sound_and_raw(tx: Tx, ids: Iterable[str], project: str | None = None) -> dict[str, Blob]:
    """Those that are undamaged and no delta: a save may reuse them, and a delta build on them.

    With `project`, only those that one of its checkpoints holds.
    """
    found = find(tx, ids, ~blobs.c.damaged, *([] if project is None else [held_by(project)]))
    # `base` is tested here: in SQL, SQLite would use its index and walk nearly every blob.
    return {i: blob for i, blob in found.items() if blob.base is None}


def held_by(project: str) -> sa.Exists:
    """A condition for `find`: a checkpoint of that project holds the blob."""
    its_project = sa.select(runs.c.project).join_from(checkpoints, runs)
    its_project = its_project.where(checkpoints.c.id == refs.c.checkpoint_id).correlate(refs)
    # As a subquery, so that the search starts at the blob and not at the project's checkpoints.
    return sa.exists().where(refs.c.blob_id == blobs.c.id, its_project.scalar_subquery() == project)


def bases(tx: Tx, ids: Iterable[str]) -> set[str]:
    """Those of the blobs that are the base of a delta."""
    return set(find(tx, ids, _IS_BASE))


def all_ids(tx: Tx) -> set[str]:
    return set(tx.scalars(sa.select(blobs.c.id)))


def damaged(tx: Tx, among: Iterable[str] | None = None) -> set[str]:
    if among is not None:
        return set(find(tx, among, blobs.c.damaged))
    return set(tx.scalars(sa.select(blobs.c.id).where(blobs.c.damaged)))


def in_pack(tx: Tx, name: str) -> list[Blob]:
    query = _LOCATION.where(blobs.c.pack == name).order_by(blobs.c.offset)
    return [Blob(*row) for row in tx.rows(query)]


def add_packs(tx: Tx, written: Iterable[Pack], *, verified: float | None = None) -> None:
    when = tx.now if verified is None else verified
    rows = [
        {"name": p.name, "size": p.size, "payload": sum(blob.stored for blob in p.blobs)}
        | {"verified": when, "bad_index": False}
        for p in written
    ]
    tx.many(tx.upsert(packs).on_conflict_do_nothing(), rows)


def insert(tx: Tx, fresh: Iterable[Blob]) -> None:
    """Blobs that have no row. Two saves that add the same ones wait in the same order."""
    ordered = sorted(fresh, key=lambda blob: (blob.base is not None, blob.id))
    tx.bulk(blobs.insert(), [*map(_row, ordered)])


def add(tx: Tx, fresh: Collection[Blob]) -> None:
    """Point each blob at a fresh copy, whatever its row said. Bases must come first."""
    insert = tx.upsert(blobs)
    changes = {name: insert.excluded[name] for name in _COLUMNS if name != "id"}
    rows = [*{blob.id: _row(blob) for blob in fresh}.values()]
    tx.bulk(insert.on_conflict_do_update(index_elements=["id"], set_=changes), rows)


def _unchanged(blob: Blob) -> sa.ColumnElement[bool]:
    return sa.and_(blobs.c.id == blob.id, blobs.c.pack == blob.pack, blobs.c.offset == blob.offset)


def swap(tx: Tx, old: Blob, new: Blob) -> bool:
    """Move a blob, unless its row has changed since it was read."""
    return tx.execute(blobs.update().where(_unchanged(old)).values(_row(new))) > 0


def set_damaged(tx: Tx, blob: Blob, value: bool) -> bool:
    """Flag a blob, or clear the flag. False if it has moved, so this copy no longer counts."""
    return tx.execute(blobs.update().where(_unchanged(blob)).values(damaged=value)) > 0


def drop_unreachable(tx: Tx, candidates: Iterable[str] | None) -> set[str]:
    """Drop those of the blobs (None for all) that nothing needs. Returns the packs they were in."""
    unreachable = sa.select(blobs.c.id, blobs.c.pack, blobs.c.base).where(
        ~sa.exists().where(refs.c.blob_id == blobs.c.id),
        ~sa.exists().where(job_pins.c.blob_id == blobs.c.id),
        ~_IS_BASE,
    )
    rows = list(tx.among(unreachable, blobs.c.id, candidates))
    tx.delete(blobs.c.id, (row.id for row in rows))
    released = {row.base for row in rows if row.base}
    return {row.pack for row in rows} | (drop_unreachable(tx, released) if released else set())


def pack_use(tx: Tx, names: Iterable[str] | None = None) -> list[PackUse]:
    total = sa.func.coalesce(sa.func.sum(blobs.c.stored), 0)
    live = sa.select(total).where(blobs.c.pack == packs.c.name).scalar_subquery()
    return [
        PackUse(r.name, r.size, int(r.live), r.payload - int(r.live), r.verified, r.bad_index)
        for r in tx.among(sa.select(packs, live.label("live")), packs.c.name, names)
    ]


def condemn_empty(tx: Tx, names: Iterable[str] | None) -> list[PackUse]:
    """Condemn those of the packs that hold no blob, and return the others."""
    use = pack_use(tx, names)
    empty = [pack.name for pack in use if not pack.live]
    tx.delete(packs.c.name, empty)
    condemn(tx, empty)
    return [pack for pack in use if pack.live]


def condemn(tx: Tx, names: Collection[str]) -> None:
    """List files for unlinking, which happens after the commit."""
    if names:
        tx.advance()
        tx.many(tx.upsert(condemned).on_conflict_do_nothing(), [{"name": name} for name in names])


def condemned_files(tx: Tx) -> list[str]:
    return tx.scalars(sa.select(condemned.c.name).order_by(condemned.c.name))


def forget_files(tx: Tx, names: Iterable[str]) -> None:
    """Take files that have been unlinked off the list."""
    tx.delete(condemned.c.name, names)


def set_verified(tx: Tx, name: str, *, bad_index: bool) -> None:
    update = packs.update().where(packs.c.name == name)
    tx.execute(update.values(verified=tx.now, bad_index=bad_index))


def on_abandoned_bases(tx: Tx) -> list[Blob]:
    """The deltas whose base no checkpoint refers to any more."""
    abandoned = ~sa.exists().where(refs.c.blob_id == blobs.c.base)
    return [Blob(*row) for row in tx.rows(_LOCATION.where(blobs.c.base.is_not(None), abandoned))]
