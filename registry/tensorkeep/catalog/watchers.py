"""Sharing a run's checkpoints among the watchers that score them."""

from tensorkeep.catalog import checkpoints, evaluations, holds
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target


def claim(tx: Tx, hold: str, run: RunRow, name: str) -> tuple[Checkpoint | None, bool]:
    """Claim the oldest checkpoint that lacks the evaluation and that no live watcher is scoring.

    Returns it, or None, and whether the run has ended with all of its checkpoints scored. Call it
    inside the gate; it is safe to repeat.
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


def scored_under(tx: Tx, hold: str) -> Target | None:
    """The run of the checkpoint that this hold claims, if that now has the claim's evaluation."""
    for claim in (each for each in holds.find(tx, "claim") if each.id == hold):
        ended = {e.name for e in evaluations.of(tx, claim.subject) if e.status != "running"}
        if claim.note in ended and (row := checkpoints.by_id(tx, claim.subject)):
            return Target(row.checkpoint.project, row.checkpoint.run)
    return None
