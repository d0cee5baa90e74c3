"""What people do to single checkpoints and policies."""

from tensorkeep.catalog import audit, checkpoints, marks, policies, runs, trash
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, InvalidInputError, NotFoundError
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep
from tensorkeep.vault.vault import Vault

_BY_HAND = "by hand"


def current(tx: Tx, checkpoint: Checkpoint) -> Row:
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


def set_pinned(vault: Vault, checkpoint: Checkpoint, pinned: bool) -> Checkpoint:
    def change(tx: Tx) -> Checkpoint:
        row = (outside_trash if pinned else current)(tx, checkpoint)
        if row.checkpoint.pinned != pinned:
            checkpoints.update(tx, [checkpoint.id], pinned=pinned)
            marks.add(tx, [checkpoint.id], marks.PINNED if pinned else marks.UNPINNED)
            audit.add_all(tx, "pin" if pinned else "unpin", [(checkpoint, _BY_HAND)])
        return current(tx, checkpoint).checkpoint

    return vault.changed(change)


def remove(vault: Vault, checkpoint: Checkpoint, ask: Ask) -> Checkpoint:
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
            trash.put(tx, "checkpoint", [(row, _BY_HAND)])
        return current(tx, checkpoint).checkpoint

    # MLflow is asked only once nothing else forbids it, and again if it learned more meanwhile.
    while (removed := vault.changed(change)) is None:
        protection.consult([vault.query(lambda tx: current(tx, checkpoint))])
    return removed


def undelete(vault: Vault, checkpoint: Checkpoint) -> Checkpoint:
    with vault.change() as tx:
        row = current(tx, checkpoint)
        held = trash.entries(tx, Target(checkpoint.project, checkpoint.run))
        if all(entry.row.checkpoint.id != checkpoint.id for entry in held):
            state = (
                "its optimizer state is gone for good" if row.checkpoint.slimmed else "it is whole"
            )
            raise NotFoundError(f"The trash holds nothing of {checkpoint}: {state}.")
        trash.take_back(tx, row, _BY_HAND)
        return current(tx, checkpoint).checkpoint


def check_keep(keep: object) -> None:
    if keep is not None and not isinstance(keep, Keep):
        raise InvalidInputError(f"A policy is a Keep, such as Keep(last=3); got {keep!r}.")


def set_policy(vault: Vault, target: Target, keep: Keep | None) -> None:
    """This is also how someone turns retention on again after a rebuild."""

    def change(tx: Tx) -> None:
        if target.run:
            runs.get(tx, target)
        policies.put(tx, target, keep.to_dict() if keep else None)
        if keep and runs.set_retention(tx, target, True):
            audit.add(tx, "policy", target, "retention turned on")

    vault.changed(change)
