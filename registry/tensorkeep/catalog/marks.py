"""The catalog's list of marks. A transaction adds them, and the store gets them after it."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa
from blake3 import blake3

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import marks, tombstones
from tensorkeep.store.layout import Mark

SAVED = "saved"
"""The commit marker. Its full name is `saved-RANK`."""
TRASHED, SLIMMED, UNDELETED = "trashed", "slimmed", "undeleted"
PINNED, UNPINNED = "pinned", "unpinned"
SHED = "shed"
"""The optimizer state is gone for good."""
RETURNED = "returned"
"""It came back from the trash with its run. An optimizer state that lay there stays there."""
FREED = "freed"
"""The tombstone. It replaces the other marks of what was freed, until it is folded into a list."""
RUN = "run"
"""The one mark that is not empty: under a run's key, it holds the run's record."""

_MARKS = sa.select(marks.c.checkpoint_id, marks.c.generation, marks.c.event)
_IS_MARKER = marks.c.event.startswith(SAVED)
# A run's record is written before its checkpoints go to the trash, and after they have left it.
# Whichever a kill leaves in the store, a rebuild then finds the whole run on one side.
_TURN = sa.case((marks.c.event == RETURNED, 0), (marks.c.event == RUN, 1), (_IS_MARKER, 3), else_=2)
_OWED = sa.select(marks.c.checkpoint_id, marks.c.manifest).where(
    marks.c.written == sa.false(), marks.c.manifest.is_not(None)
)


def add(tx: Tx, checkpoint_ids: Iterable[str], event: str) -> None:
    insert(tx, [Mark(each, tx.advance(), event) for each in checkpoint_ids], written=False)


def insert(tx: Tx, found: Iterable[Mark], *, written: bool) -> None:
    rows = [dict(zip(marks.c.keys(), (*mark, written, None), strict=True)) for mark in found]
    tx.many(tx.upsert(marks).on_conflict_do_nothing(), rows)


def owe_manifest(tx: Tx, checkpoint_id: str, manifest: bytes) -> None:
    """Have the manifest written to the store just before the checkpoint's commit marker."""
    marker = marks.update().where(marks.c.checkpoint_id == checkpoint_id, _IS_MARKER)
    tx.execute(marker.values(manifest=manifest))


def add_record(tx: Tx, key: str, record: bytes) -> None:
    row = {"checkpoint_id": key, "generation": tx.advance(), "event": RUN, "manifest": record}
    tx.execute(marks.insert().values(**row, written=False))


def owed_manifests(tx: Tx) -> dict[str, bytes]:
    """By a checkpoint's id; and by a run's key, the records that are owed."""
    return {row.checkpoint_id: row.manifest for row in tx.rows(_OWED)}


def unwritten(tx: Tx) -> list[Mark]:
    """In the order to write them: a checkpoint that arrives slimmed or pinned has several."""
    query = _MARKS.where(marks.c.written == sa.false()).order_by(marks.c.generation, _TURN)
    return [Mark(*row) for row in tx.rows(query)]


def any_unwritten(tx: Tx) -> bool:
    return tx.first(_MARKS.where(marks.c.written == sa.false()).limit(1)) is not None


def every(tx: Tx) -> list[Mark]:
    return [Mark(*row) for row in tx.rows(_MARKS)]


def has(tx: Tx, checkpoint_id: str, event: str) -> bool:
    theirs = _MARKS.where(marks.c.checkpoint_id == checkpoint_id, marks.c.event == event)
    return tx.first(theirs.limit(1)) is not None


def set_written(tx: Tx, written: Collection[Mark]) -> None:
    """Note that the store has these marks. The row of a tombstone is then deleted."""
    which = [column == sa.bindparam(f"its_{column.name}") for column in marks.primary_key]
    names = [f"its_{column.name}" for column in marks.primary_key]
    rows = [dict(zip(names, mark, strict=True)) for mark in written]
    tx.many(marks.delete().where(*which), [row for row in rows if row["its_event"] == FREED])
    tx.many(marks.update().where(*which).values(written=True, manifest=None), rows)


def of_attempt(key: str) -> str:
    """The id of an attempt's tombstone. A copy may bring any key, even a checkpoint's id."""
    return blake3(f"attempt {key}".encode()).hexdigest(10)


def bury(tx: Tx, ids: Collection[str]) -> list[str]:
    """Replace the marks of these ids by tombstones. Returns the names of the marks replaced."""
    replaced = [mark.name for mark in take(tx, ids) if mark.event != FREED]
    add(tx, ids, FREED)
    note_freed(tx, ids, tx.advanced)
    return replaced


def note_freed(tx: Tx, ids: Iterable[str], generation: int | None = None) -> None:
    rows = [{"id": each, "generation": generation} for each in ids]
    tx.many(tx.upsert(tombstones).on_conflict_do_nothing(), rows)


def loose_tombstones(tx: Tx) -> list[Mark]:
    """Those that are known to be a file each."""
    rows = tx.rows(sa.select(tombstones).where(tombstones.c.generation >= 0))
    return [Mark(row.id, row.generation, FREED) for row in rows]


def note_folded(tx: Tx, ids: Iterable[str]) -> None:
    for batch in batches(ids):
        tx.execute(tombstones.update().where(tombstones.c.id.in_(batch)).values(generation=None))


def freed(tx: Tx, checkpoint_ids: Iterable[str]) -> set[str]:
    """Those of the checkpoints that are gone for good."""
    return {row.id for row in tx.among(sa.select(tombstones.c.id), tombstones.c.id, checkpoint_ids)}


def take(tx: Tx, checkpoint_ids: Iterable[str]) -> list[Mark]:
    """Forget the marks of these checkpoints, and return them."""
    taken = []
    for batch in batches(checkpoint_ids):
        theirs = marks.c.checkpoint_id.in_(batch)
        taken += [Mark(*row) for row in tx.rows(_MARKS.where(theirs))]
        tx.execute(marks.delete().where(theirs))
    return taken
