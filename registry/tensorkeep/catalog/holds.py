"""Holds, which expire unless their holder renews them: jobs, leases, watchers, claims, locks."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.liveness import is_live, term
from tensorkeep.catalog.tables import holds

Kind = Literal["job", "lease", "watcher", "claim", "lock"]


@dataclass(frozen=True)
class Hold:
    id: str
    kind: Kind
    subject: str
    """A lease's or claim's checkpoint id, a watcher's run id, a lock's name."""
    note: str | None
    """A lease's holder; the name of a watcher's or claim's evaluation."""
    live: bool


def add(tx: Tx, hold_id: str, kind: Kind, subject: str, note: str | None = None) -> None:
    row = {"id": hold_id, "kind": kind, "subject": subject, "note": note}
    insert = tx.upsert(holds).values(**row, **term(tx))
    tx.execute(insert.on_conflict_do_nothing())


def renew(tx: Tx, hold_id: str) -> bool:
    """Extend a hold. Returns False if it was dropped in the meantime."""
    expiry = holds.update().where(holds.c.id == hold_id)
    return tx.execute(expiry.values(**term(tx))) > 0


def drop(tx: Tx, ids: Collection[str]) -> int:
    return sum(tx.execute(holds.delete().where(holds.c.id == hold_id)) for hold_id in ids)


def find(tx: Tx, kind: Kind, subject: str | None = None) -> list[Hold]:
    query = sa.select(holds).where(holds.c.kind == kind)
    if subject is not None:
        query = query.where(holds.c.subject == subject)
    return [Hold(r.id, r.kind, r.subject, r.note, is_live(tx, r)) for r in tx.rows(query)]


def live(tx: Tx, kind: Kind, subject: str | None = None) -> list[Hold]:
    return [hold for hold in find(tx, kind, subject) if hold.live]


def exists(tx: Tx, hold_id: str) -> bool:
    return tx.first(sa.select(holds.c.id).where(holds.c.id == hold_id)) is not None


def drop_dead(tx: Tx, kind: Kind, subject: str | None = None) -> None:
    drop(tx, [hold.id for hold in find(tx, kind, subject) if not hold.live])


def lock(tx: Tx, hold_id: str, name: str) -> bool:
    """Take the named lock unless another live holder has it. Call it inside the gate."""
    drop_dead(tx, "lock", name)
    if any(hold.id != hold_id for hold in find(tx, "lock", name)):
        return False
    add(tx, hold_id, "lock", name)
    return True
