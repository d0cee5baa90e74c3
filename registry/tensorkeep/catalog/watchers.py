"""Sharing a run's checkpoints among the watchers that score them."""

from tensorkeep.catalog import checkpoints, evaluations, holds
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.records import Checkpoint


def claim(tx: Tx, hold: str, run: RunRow, name: str) -> tuple[Checkpoint | None, bool]:
    """Claim the oldest checkpoint that lacks the evaluation and that no live watcher is scoring.

    The flag says that no work is left or to come. Call it inside the gate; it is safe to repeat.
    """
    holds.drop(tx, [hold])
    holds.drop_dead(tx, "claim")
    taken = {each.subject for each in holds.find(tx, "claim") if each.note == name}
    unscored = evaluations.unscored(tx, run.id, name)
    for checkpoint_id in unscored:
        if checkpoint_id not in taken:
            holds.add(tx, hold, "claim", checkpoint_id, name)
            return checkpoints.by_ids(tx, [checkpoint_id])[checkpoint_id].checkpoint, False
    return None, not unscored and run.status != "running"
