"""The stored retention policies, as plain rules."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import audit
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import events, policies
from tensorkeep.refs import Target

_COPIED = "copied: "
"""Starts the reason in the audit log if a copy has brought the policy."""


class StoredPolicy(NamedTuple):
    target: str
    rules: dict[str, Any]
    version: str

    @property
    def bounds_project(self) -> bool:
        """Whether its `max_bytes` limits all of a project's runs together."""
        return self.target.endswith("/") and "max_bytes" in self.rules


class Draft(NamedTuple):
    """A policy that is not stored yet. With None for `rules`, one that is not cleared yet."""

    target: Target
    rules: dict[str, Any] | None


def put(tx: Tx, target: Target, rules: dict[str, Any] | None, *, copied: bool = False) -> None:
    """Store a policy, or clear it with None. Setting what is there already changes nothing."""
    theirs = policies.c.target == str(target)
    if tx.scalar(sa.select(policies.c.rules).where(theirs)) == rules:
        return
    version = str(tx.advance())
    tx.execute(policies.delete().where(theirs))
    if rules:
        tx.execute(policies.insert().values(target=str(target), rules=rules, version=version))
    summary = ", ".join(f"{name}={value}" for name, value in (rules or {}).items())
    audit.add(tx, "policy", target, (_COPIED if copied else "") + (summary or "cleared"))


def move(tx: Tx, run: Target, to: Target | None) -> None:
    """Have a run's own policy follow it to a new name; or, with None, go with it."""
    theirs = policies.c.target == str(run)
    tx.execute(
        policies.update().where(theirs).values(target=str(to))
        if to
        else policies.delete().where(theirs)
    )


def last_set(tx: Tx, target: Target) -> float | None:
    """When someone last set or cleared the target's policy here. A copy does not count."""
    e = events.c
    theirs = audit.about(target), e.action == "policy", ~e.reason.startswith(_COPIED)
    time: float | None = tx.scalar(sa.select(sa.func.max(e.time)).where(*theirs))
    return time


def every(tx: Tx, target: Target | None, draft: Draft | None = None) -> dict[str, StoredPolicy]:
    """The policies that bear on the target, by their own targets, as if `draft` were stored."""
    query = sa.select(policies).where(audit.concerns(policies.c.target, target))
    found = {row.target: StoredPolicy(*row) for row in tx.rows(query.order_by(policies.c.target))}
    if draft:
        found.pop(name := str(draft.target), None)
        found |= {name: StoredPolicy(name, draft.rules, "draft")} if draft.rules else {}
    return found


def of_run(found: Mapping[str, StoredPolicy], run: Target) -> StoredPolicy | None:
    """Among those that `every` found: the run's own policy, else its project's."""
    return found.get(str(run)) or found.get(f"{run.project}/")


def governing(tx: Tx, target: Target, draft: Draft | None = None) -> StoredPolicy | None:
    return of_run(every(tx, target, draft), target)
