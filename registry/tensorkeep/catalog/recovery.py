"""The statements that only a rebuild needs."""

from collections.abc import Iterable

from tensorkeep.catalog import messages, tables
from tensorkeep.catalog.database import Tx, batches


def clear(tx: Tx, vanished: Iterable[str], *, own: bool) -> None:
    """Drop all that the store will say again, and the checkpoints that it no longer has.

    Unless the catalog is the store's `own`, what it has condemned or buried is about another
    store's files, and its checkpoints live on there.
    """
    for table in (tables.refs, tables.trash, tables.job_pins, tables.marks):
        tx.execute(table.delete())
    tx.execute(tables.holds.delete().where(tables.holds.c.kind == "job"))
    tx.execute(tables.blobs.delete().where(tables.blobs.c.base.is_not(None)))
    foreign = () if own else (tables.condemned, tables.dead_jobs, tables.outbox)
    for table in (tables.blobs, tables.packs, *foreign):
        tx.execute(table.delete())
    for batch in batches(vanished):
        if own:
            messages.checkpoints_freed(tx, batch)
        tx.execute(tables.evaluations.delete().where(tables.evaluations.c.checkpoint_id.in_(batch)))
        tx.execute(tables.checkpoints.delete().where(tables.checkpoints.c.id.in_(batch)))


def doubt_mlflow(tx: Tx, checkpoint_id: str) -> None:
    """Have retention ask MLflow about it, whatever the catalog knew."""
    columns = tables.checkpoints.c
    update = tables.checkpoints.update().where(columns.id == checkpoint_id)
    tx.execute(update.values(mirrored=columns.mirrored + 1))
