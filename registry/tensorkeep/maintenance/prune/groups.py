"""Reading from the catalog the groups of runs that retention plans for, and planning for one."""

from collections import defaultdict
from dataclasses import dataclass

from tensorkeep.catalog import checkpoints, policies, runs, space
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.errors import NotFoundError
from tensorkeep.maintenance.protection import Protection
from tensorkeep.records import Plan, moment
from tensorkeep.refs import Target
from tensorkeep.retention import planner
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.policy import Keep, from_rules


@dataclass
class RunGroup:
    """Runs that are planned together: one run, or a project's under a shared `max_bytes`."""

    scope: Target
    keep: Keep | None
    version: str | None
    """The stored policy's version; None without one, or for a policy given in the call."""
    members: list[tuple[RunRow, list[Row]]]
    now: float
    holdings: space.Holdings | None

    @property
    def rows(self) -> dict[str, Row]:
        return {row.checkpoint.id: row for _, rows in self.members for row in rows}

    def plan(self, protection: Protection) -> Plan:
        facts = [
            planner.RunFacts(
                name=str(run.target),
                saved=[row.checkpoint for row in rows],
                # A write under a clock that was behind sets `updated` back.
                last_write=max(moment(run.updated), *(row.checkpoint.created for row in rows)),
                with_optimizer={row.checkpoint.id for row in rows if row.has_optimizer},
                protected={r.checkpoint.id: why for r in rows if (why := protection.reasons(r))},
                interrupted=run.status == "interrupted",
            )
            for run, rows in self.members
        ]
        if self.keep:
            ledger = Ledger(*self.holdings) if self.holdings else None
            return planner.plan(facts, self.keep, moment(self.now), ledger)
        if self.version is None:
            return planner.keep_all(facts[0], "no policy")
        plan = planner.keep_all(facts[0], "retention is off since a rebuild")
        plan.warnings.append(
            f"Retention is off for {self.scope} since a rebuild. Check its pins and evaluation "
            "results, then turn it on by setting its policy with `tensorkeep policy set`."
        )
        return plan


def find_groups(tx: Tx, target: Target | None, keep: Keep | None = None) -> list[RunGroup]:
    """The groups that cover the target. A run's group may be its whole project."""
    if target and target.run:
        runs.get(tx, target)
        stored = None if keep else policies.governing(tx, target)
        if stored and stored.target.endswith("/") and "max_bytes" in stored.rules:
            whole = find_groups(tx, Target(target.project))
            return [g for g in whole if any(run.target == target for run, _ in g.members)]
    elif target and not runs.find(tx, target):
        raise NotFoundError(f"No project {target.project}. `tensorkeep runs` lists all.")

    rows = defaultdict(list)
    for row in checkpoints.live(tx, target):
        rows[row.run_id].append(row)
    every = policies.every(tx, target)
    groups: dict[Target, RunGroup] = {}
    for run in runs.find(tx, target):
        if run.id not in rows:
            continue
        stored = None if keep else policies.of_run(every, run.target)
        policy = from_rules(stored.rules) if stored and run.retention else keep
        shared = stored.target.endswith("/") if stored else not (target and target.run)
        scope = Target(run.project) if policy and policy.max_bytes and shared else run.target
        if scope not in groups:
            holdings = space.holdings(tx, scope) if policy and policy.max_bytes else None
            version = stored.version if stored else None
            groups[scope] = RunGroup(scope, policy, version, [], tx.now, holdings)
        groups[scope].members.append((run, rows[run.id]))
    return list(groups.values())
