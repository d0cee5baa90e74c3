"""Gathering from the catalog what retention needs to plan, and planning."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tensorkeep.catalog import checkpoints, policies, runs, space
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.errors import NotFoundError
from tensorkeep.maintenance.protection import Protection
from tensorkeep.records import Plan, moment
from tensorkeep.refs import Target
from tensorkeep.retention import planning
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.policy import Keep, from_rules


class _Member(NamedTuple):
    run: RunRow
    rows: list[Row]


@dataclass
class Unit:
    """Runs that are planned together: one run, or a project's under a shared `max_bytes`."""

    scope: Target
    keep: Keep | None
    version: str | None
    """That of the stored policy; None for one that applies to this call only."""
    members: list[_Member]
    now: float
    holdings: space.Holdings | None

    @property
    def rows(self) -> dict[str, Row]:
        return {row.checkpoint.id: row for member in self.members for row in member.rows}

    def plan(self, protection: Protection) -> Plan:
        facts = [
            planning.RunFacts(
                name=str(run.target),
                saved=[row.checkpoint for row in rows],
                last_write=moment(run.updated),
                with_optimizer={row.checkpoint.id for row in rows if row.has_optimizer},
                protected={r.checkpoint.id: why for r in rows if (why := protection.reasons(r))},
            )
            for run, rows in self.members
        ]
        if self.keep:
            ledger = Ledger(*self.holdings) if self.holdings else None
            return planning.plan(facts, self.keep, moment(self.now), ledger)
        if self.version is None:
            return planning.keep_all(facts[0], "no policy")
        plan = planning.keep_all(facts[0], "retention is off since a rebuild")
        plan.warnings.append(
            f"Retention is off for {self.scope} since a rebuild. Check its pins and evaluation "
            "results, then turn it on by setting its policy with `tensorkeep policy set`."
        )
        return plan


def survey(tx: Tx, target: Target | None, keep: Keep | None = None) -> list[Unit]:
    """The units that cover the target. One of them may reach beyond it, to the whole project."""
    if target and target.run:
        runs.get(tx, target)
        stored = None if keep else policies.governing(tx, target)
        if stored and stored.target.endswith("/") and "max_bytes" in stored.rules:
            whole = survey(tx, Target(target.project))
            return [u for u in whole if any(run.target == target for run, _ in u.members)]
    elif target and not runs.find(tx, target):
        raise NotFoundError(f"No project {target.project}. `tensorkeep runs` lists all.")

    rows = defaultdict(list)
    for row in checkpoints.live(tx, target):
        rows[row.run_id].append(row)
    every = policies.every(tx, target)
    units: dict[Target, Unit] = {}
    for run in runs.find(tx, target):
        if run.id not in rows:
            continue
        stored = None if keep else every.get(str(run.target)) or every.get(f"{run.project}/")
        policy = from_rules(stored.rules) if stored and run.retention else keep
        shared = stored.target.endswith("/") if stored else not (target and target.run)
        scope = Target(run.project) if policy and policy.max_bytes and shared else run.target
        if scope not in units:
            holdings = space.holdings(tx, scope) if policy and policy.max_bytes else None
            units[scope] = Unit(
                scope, policy, stored.version if stored else None, [], tx.now, holdings
            )
        units[scope].members.append(_Member(run, rows[run.id]))
    return list(units.values())
