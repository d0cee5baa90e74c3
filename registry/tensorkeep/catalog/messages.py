"""Adding messages for MLflow to the outbox, in the transaction of the change that they report.

Messages are left even if the registry has no mirror, so that one which is set up later gets the
history too.
"""

from collections.abc import Iterable
from typing import Any, Literal

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import attempts, checkpoints, outbox

Kind = Literal[
    "started",
    "checkpoint",
    "recorded",
    "freed",
    "ended",
    "described",
    "removed",
    "undeleted",
    "gone",
]
"""`described` is a change of name, tags or note. `gone` is all that a freed run leaves."""


def leave(
    tx: Tx, run_id: int, kind: Kind, checkpoint_id: str | None = None, **payload: Any
) -> None:
    row = {"run_id": run_id, "kind": kind, "checkpoint_id": checkpoint_id, "payload": payload}
    tx.execute(outbox.insert().values(**row, time=tx.now))
    tx.messaged.add(run_id)


def started(tx: Tx, run_id: int, active: tuple[str, str] | None = None, **payload: Any) -> None:
    """Report the run's newest attempt. `active` is the URI and id of the caller's MLflow run."""
    attempt = tx.scalar(sa.select(sa.func.max(attempts.c.id)).where(attempts.c.run_id == run_id))
    leave(tx, run_id, "started", attempt=attempt, active=active, **payload)


def checkpoints_freed(tx: Tx, ids: Iterable[str]) -> None:
    """Withdraw the messages that announce these checkpoints, and report those that MLflow knows."""
    for batch in batches(ids):
        stale = sa.and_(outbox.c.checkpoint_id.in_(batch), outbox.c.kind == "checkpoint")
        tx.execute(outbox.delete().where(stale))
        known = sa.select(checkpoints).where(checkpoints.c.mirrored > 0)
        for row in tx.among(known, checkpoints.c.id, batch):
            leave(tx, row.run_id, "freed", row.id, model_id=row.mlflow_model_id)
