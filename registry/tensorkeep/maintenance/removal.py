"""Removing one checkpoint by hand, and taking one back from the trash."""

from tensorkeep.catalog import checkpoints, trash
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.records import Checkpoint
from tensorkeep.repository.repository import Repository

BY_HAND = "by hand"


def current(tx: Tx, checkpoint: Checkpoint) -> Row:
    """The checkpoint's row as it is in this transaction."""
    if (row := checkpoints.by_id(tx, checkpoint.id)) is None:
        raise NotFoundError(f"{checkpoint} was removed for good. `tensorkeep audit` says why.")
    return row


def outside_trash(tx: Tx, checkpoint: Checkpoint) -> Row:
    row = current(tx, checkpoint)
    if row.checkpoint.trashed:
        raise ConflictError(
            f"{checkpoint} is in the trash. `tensorkeep undelete {checkpoint.ref}` brings it back."
        )
    return row


def remove(repo: Repository, checkpoint: Checkpoint, ask: Ask) -> Checkpoint:
    protection = Protection(ask)

    def change(tx: Tx) -> Checkpoint | None:
        row = current(tx, checkpoint)
        protection.look(tx)
        if not row.checkpoint.trashed:
            if reasons := protection.reasons(row):
                raise ConflictError(
                    f"{checkpoint} is protected and was not removed: {'; '.join(reasons)}. "
                    "Lift that first, or wait until it ends."
                )
            if not protection.allows(row):
                return None
            trash.put(tx, "checkpoint", [(row, BY_HAND)])
        return current(tx, checkpoint).checkpoint

    # MLflow is asked only once nothing else forbids it, and again if it learned more meanwhile.
    while (removed := repo.changed(change)) is None:
        protection.consult([repo.query(lambda tx: current(tx, checkpoint))])
    return removed


def held_in_trash(tx: Tx, checkpoint: Checkpoint) -> Row:
    row = current(tx, checkpoint)
    if not trash.entries(tx, None, of=[checkpoint.id]):
        state = "its optimizer state is gone for good" if row.checkpoint.slimmed else "it is whole"
        raise NotFoundError(f"The trash holds nothing of {checkpoint}: {state}.")
    return row


def undelete(repo: Repository, checkpoint: Checkpoint) -> Checkpoint:
    with repo.change() as tx:
        trash.take_back(tx, held_in_trash(tx, checkpoint), BY_HAND)
        return current(tx, checkpoint).checkpoint
