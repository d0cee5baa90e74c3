"""What transactions leave in the outbox for MLflow.

Messages are left whether or not the registry has a mirror, so one that is set later gets the
past too. A message about a checkpoint goes when the checkpoint does.
"""

from collections.abc import Iterable
from typing import Any, Literal

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import attempts, checkpoints, outbox

Kind = Literal["started", "checkpoint", "recorded", "freed", "ended"]


def leave(
    tx: Tx, run_id: int, kind: Kind, checkpoint_id: str | None = None, **payload: Any
) -> None:
    row = {"run_id": run_id, "kind": kind, "checkpoint_id": checkpoint_id, "payload": payload}
    tx.execute(outbox.insert().values(**row, time=tx.now))


def started(tx: Tx, run_id: int, active: tuple[str, str] | None = None) -> None:
    """For the run's newest attempt. `active` is the URI and id of the caller's own MLflow run."""
    attempt = tx.scalar(sa.select(sa.func.max(attempts.c.id)).where(attempts.c.run_id == run_id))
    leave(tx, run_id, "started", attempt=attempt, active=active)


def checkpoints_freed(tx: Tx, ids: Iterable[str]) -> None:
    for batch in batches(ids):
        stale = sa.and_(outbox.c.checkpoint_id.in_(batch), outbox.c.kind == "checkpoint")
        tx.execute(outbox.delete().where(stale))
        known = sa.select(checkpoints).where(
            checkpoints.c.id.in_(batch), checkpoints.c.mirrored > 0
        )
        for row in tx.rows(known):
            leave(tx, row.run_id, "freed", row.id, model_id=row.mlflow_model_id)
