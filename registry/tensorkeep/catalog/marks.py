"""The marks that the store has, or is owed. A transaction adds them; they are written after it."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import marks
from tensorkeep.store.layout import Mark

SAVED = "saved"
"""The commit marker. Its full name is `saved-RANK`."""
TRASHED, SLIMMED, UNDELETED = "trashed", "slimmed", "undeleted"
PINNED, UNPINNED = "pinned", "unpinned"
SHED = "shed"
"""The optimizer state is gone for good."""
FREED = "freed"
"""The tombstone, which is the only mark that stays."""

_MARKS = sa.select(marks.c.checkpoint_id, marks.c.generation, marks.c.event)


def add(tx: Tx, checkpoint_ids: Iterable[str], event: str) -> None:
    insert(tx, [Mark(each, tx.advance(), event) for each in checkpoint_ids], written=False)


def insert(tx: Tx, found: Iterable[Mark], *, written: bool) -> None:
    rows = [dict(zip(marks.c.keys(), (*mark, written), strict=True)) for mark in found]
    tx.many(tx.upsert(marks).on_conflict_do_nothing(), rows)


def unwritten(tx: Tx) -> list[Mark]:
    query = _MARKS.where(marks.c.written == sa.false()).order_by(marks.c.generation)
    return [Mark(*row) for row in tx.rows(query)]


def any_unwritten(tx: Tx) -> bool:
    return tx.first(_MARKS.where(marks.c.written == sa.false()).limit(1)) is not None


def every(tx: Tx) -> list[Mark]:
    return [Mark(*row) for row in tx.rows(_MARKS)]


def set_written(tx: Tx, written: Collection[Mark]) -> None:
    """A tombstone that the store has needs no row any more."""
    which = [column == sa.bindparam(f"its_{column.name}") for column in marks.primary_key]
    names = [f"its_{column.name}" for column in marks.primary_key]
    rows = [dict(zip(names, mark, strict=True)) for mark in written]
    tx.many(marks.delete().where(*which), [row for row in rows if row["its_event"] == FREED])
    tx.many(marks.update().where(*which).values(written=True), rows)


def take(tx: Tx, checkpoint_ids: Iterable[str]) -> list[Mark]:
    """Forget the marks of these checkpoints, and return them."""
    taken = []
    for batch in batches(checkpoint_ids):
        theirs = marks.c.checkpoint_id.in_(batch)
        taken += [Mark(*row) for row in tx.rows(_MARKS.where(theirs))]
        tx.execute(marks.delete().where(theirs))
    return taken
