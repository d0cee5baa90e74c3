"""Stored retention policies, as plain rules."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import audit
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import policies
from tensorkeep.refs import Target


class Stored(NamedTuple):
    target: str
    rules: dict[str, Any]
    version: str


def put(tx: Tx, target: Target, rules: dict[str, Any] | None) -> None:
    """Store a policy, or clear it with None. Setting what is there already changes nothing."""
    theirs = policies.c.target == str(target)
    if tx.scalar(sa.select(policies.c.rules).where(theirs)) == rules:
        return
    version = str(tx.advance())
    tx.execute(policies.delete().where(theirs))
    if rules:
        tx.execute(policies.insert().values(target=str(target), rules=rules, version=version))
    summary = ", ".join(f"{name}={value}" for name, value in (rules or {}).items())
    audit.add(tx, "policy", target, summary or "cleared")


def every(tx: Tx, target: Target | None) -> dict[str, Stored]:
    """The policies that bear on the target, by their own targets."""
    query = sa.select(policies).where(audit.concerns(policies.c.target, target))
    return {row.target: Stored(*row) for row in tx.rows(query.order_by(policies.c.target))}


def governing(tx: Tx, target: Target) -> Stored | None:
    """The run's own policy, else its project's."""
    found = every(tx, target)
    return found.get(str(target)) or found.get(f"{target.project}/")
