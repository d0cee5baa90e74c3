"""Runs that no training started: those of an import, and those that a rebuild finds."""

from typing import Any

from tensorkeep.catalog import messages, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.refs import Target
from tensorkeep.store.layout import new_id


def find_or_create(tx: Tx, target: Target, config: dict[Any, Any], created: float) -> int:
    """The run's id. A new one is finished, with one attempt, and MLflow is told of it."""
    if found := runs.named(tx, target):
        return found.id
    run_id = runs.create(tx, target, config, created).id
    runs.add_attempt(tx, run_id, new_id(), config, {})
    messages.started(tx, run_id)
    messages.leave(tx, run_id, "ended", status="finished")
    return run_id
