"""The statements that only a rebuild needs."""

from collections.abc import Iterable

from tensorkeep.catalog import messages, scores, tables
from tensorkeep.catalog.database import Tx, batches


def clear(tx: Tx, vanished: Iterable[str], *, own: bool) -> None:
    """Delete the rows that a rebuild makes again from the store, and the `vanished` checkpoints.

    If the catalog is not the store's `own`, its condemned files, dead jobs and messages are about
    another store, so they are dropped. Its checkpoints live on in that store, so MLflow is not told
    that they are freed.
    """
    for table in (tables.refs, tables.trash, tables.job_pins, tables.marks, tables.tombstones):
        tx.execute(table.delete())
    tx.execute(tables.holds.delete().where(tables.holds.c.kind == "job"))
    tx.execute(tables.blobs.delete().where(tables.blobs.c.base.is_not(None)))
    foreign = () if own else (tables.condemned, tables.dead_jobs, tables.outbox)
    for table in (tables.blobs, tables.packs, *foreign):
        tx.execute(table.delete())
    for batch in batches(vanished):
        if own:
            messages.checkpoints_freed(tx, batch)
        scores.release(tx, batch)
        tx.execute(tables.evaluations.delete().where(tables.evaluations.c.checkpoint_id.in_(batch)))
        tx.execute(tables.checkpoints.delete().where(tables.checkpoints.c.id.in_(batch)))
