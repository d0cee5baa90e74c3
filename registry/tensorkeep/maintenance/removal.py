"""Removing a checkpoint or a run by hand, and taking one back from the trash."""

from tensorkeep.catalog import checkpoints, run_records, run_trash, runs, trash
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.records import Checkpoint, TrashedRun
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
        runs.check_writable(runs.by_id(tx, row.run_id))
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
    runs.check_writable(runs.by_id(tx, row.run_id))
    if not trash.entries(tx, None, of=[checkpoint.id]):
        state = "its optimizer state is gone for good" if row.checkpoint.slimmed else "it is whole"
        raise NotFoundError(f"The trash holds nothing of {checkpoint}: {state}.")
    return row


def undelete(repo: Repository, checkpoint: Checkpoint) -> Checkpoint:
    with repo.change() as tx:
        trash.take_back(tx, held_in_trash(tx, checkpoint), BY_HAND)
        return current(tx, checkpoint).checkpoint


def remove_run(repo: Repository, run_id: int, ask: Ask, *, dry_run: bool) -> TrashedRun:
    """All of it goes to the trash in one transaction, or nothing does."""
    protection = Protection(ask)

    def change(tx: Tx) -> TrashedRun | list[Row]:
        run = runs.by_id(tx, run_id)
        if run.removed is not None:
            return run_trash.entries(tx, run.target)[0]
        if run.status == "running":
            raise ConflictError(f"{run.target} is running, and was not removed. Stop it first.")
        run_records.check_no_import(tx, run)
        attached = checkpoints.by_ids(tx, (a.id for a in checkpoints.attachments(tx, run.target)))
        rows = [*checkpoints.live(tx, run.target), *attached.values()]
        protection.look(tx)
        if held := [(row.checkpoint.step, why) for row in rows if (why := protection.reasons(row))]:
            listed = "; ".join(f"step {step}: {', '.join(why)}" for step, why in held[:3])
            more = f"; and {len(held) - 3:,} more" if held[3:] else ""
            raise ConflictError(
                f"{run.target} is protected and was not removed ({listed}{more}). Lift that first, "
                "or wait until it ends."
            )
        if not all(map(protection.allows, rows)):
            return rows
        if not dry_run:
            run_trash.put(tx, run, rows)
        return run_trash.entry(run, rows, tx.now)

    while isinstance(result := (repo.query if dry_run else repo.changed)(change), list):
        protection.consult(result)
    return result
