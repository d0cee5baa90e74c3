"""Reading from the catalog the groups of runs that retention plans for, and planning for one."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from tensorkeep.catalog import checkpoints, evaluations, holds, policies, runs, space, standings
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.maintenance.protection import Protection
from tensorkeep.records import Plan, moment
from tensorkeep.refs import Target, parse_run
from tensorkeep.retention import best_runs, planner
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.policy import Keep, from_rules, only_samples, rankings


@dataclass
class RunGroup:
    """Runs that are planned together: one run, or a project's under `max_bytes` or `best_runs`."""

    scope: Target
    keep: Keep | None
    version: str | None
    """The stored policy's version; None without one, or for a policy given in the call."""
    members: list[tuple[RunRow, list[Row]]]
    now: float
    holdings: space.Holdings | None
    outranked: dict[int, str]
    among: Collection[int] | None
    """The ids of the runs that it was limited to."""
    warnings: list[str] = field(default_factory=list)

    @property
    def rows(self) -> dict[str, Row]:
        return {row.checkpoint.id: row for _, rows in self.members for row in rows}

    def plan(self, protection: Protection) -> Plan:
        plan = self._plan(protection)
        plan.warnings.extend(self.warnings)
        return plan

    def _plan(self, protection: Protection) -> Plan:
        facts = [
            planner.RunFacts(
                name=str(run.target),
                saved=[row.checkpoint for row in rows],
                # A write under a clock that was behind sets `updated` back.
                last_write=max(moment(run.updated), *(row.checkpoint.created for row in rows)),
                with_optimizer={row.checkpoint.id for row in rows if row.has_optimizer},
                protected={r.checkpoint.id: why for r in rows if (why := protection.reasons(r))},
                interrupted=run.status == "interrupted",
                outranked=self.outranked.get(run.id),
            )
            for run, rows in self.members
        ]
        if self.keep and only_samples(self.keep):
            return planner.keep_all(facts[0], "no rule for checkpoints")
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


def outranked(tx: Tx, project: Target, keep: Keep) -> dict[int, str]:
    """By id, why `best_runs` takes the checkpoints of some runs."""
    # While a watcher is still scoring a run, or an import filling it, its best may be yet to come.
    watched = ((int(each.subject), each.note or "") for each in holds.live(tx, "watcher"))
    unfinished = {run_id for run_id, name in watched if evaluations.unscored(tx, run_id, name)}
    for lock in holds.live(tx, "lock"):
        kind, _, name = lock.subject.partition(" ")
        if kind == "import" and (run := runs.named(tx, parse_run(name))):
            unfinished.add(run.id)
    unfinished.update(run.id for run in runs.in_doubt(tx, project))
    found = {r: standings.of(tx, project, r.metric, finished=True) for r in rankings(keep)}
    holding = checkpoints.runs_holding_any(tx, project) - unfinished
    return best_runs.outranked(found, holding, keep.best_runs or 0)


def retention_is_on(run: RunRow, draft: policies.Draft | None) -> bool:
    """A rebuild turns it off, and storing a policy turns it on again."""
    return run.retention or bool(draft and draft.rules)


def find_groups(
    tx: Tx,
    target: Target | None,
    keep: Keep | None = None,
    among: Collection[int] | None = None,
    draft: policies.Draft | None = None,
) -> list[RunGroup]:
    """The groups that cover the target, or those `among` its runs. A run's may be its project.

    `keep` stands in for every stored policy, and the target's `draft` only for the target's own.
    """
    one_run = bool(target and target.run)
    if target and target.run:
        runs.get(tx, target)
        stored = None if keep else policies.governing(tx, target, draft)
        if stored and stored.bounds_project:
            whole = find_groups(tx, Target(target.project), draft=draft)
            return [g for g in whole if any(run.target == target for run, _ in g.members)]
    elif target:
        runs.check_project(tx, target.project)

    rows = defaultdict(list)
    for row in checkpoints.live(tx, target, among):
        rows[row.run_id].append(row)
    every = policies.every(tx, target, draft)
    parsed = cache(lambda name: from_rules(every[name].rules))
    groups: dict[Target, RunGroup] = {}
    exempt = defaultdict(list)
    for run in runs.find(tx, target):
        if run.id not in rows:
            continue
        stored = None if keep else policies.of_run(every, run.target)
        policy = parsed(stored.target) if stored and retention_is_on(run, draft) else keep
        shared = stored.target.endswith("/") if stored else not one_run
        if not shared:
            exempt[Target(run.project)].append(run.name)
        joint = policy and shared and (policy.max_bytes or (policy.best_runs and not one_run))
        scope = Target(run.project) if joint else run.target
        if scope not in groups:
            holdings = space.holdings(tx, scope) if policy and policy.max_bytes else None
            version = stored.version if stored else None
            # A run that trains is not ranked, so the pruning after its saves need rank no other.
            ranks = policy and policy.best_runs and shared and (joint or run.status == "finished")
            losers = outranked(tx, Target(run.project), policy) if policy and ranks else {}
            groups[scope] = RunGroup(scope, policy, version, [], tx.now, holdings, losers, among)
            if ranks and not one_run and (doubted := runs.in_doubt(tx, scope)):
                groups[scope].warnings.append(
                    f"best_runs takes nothing from the runs of {scope} that a rebuild recovered, "
                    f"since they may be waiting to resume: {some([r.name for r in doubted])}. "
                    "Resume them, or remove them with `tensorkeep rm --run`."
                )
        groups[scope].members.append((run, rows[run.id]))
    for project, names in exempt.items() if not (one_run or among) else ():
        if "best_runs" in getattr(every.get(str(project)), "rules", ()):
            first = next(g for g in groups.values() if g.scope.project == project.project)
            first.warnings.append(
                f"best_runs takes nothing from the runs of {project} that have a policy of their "
                f"own: {some(names)}. `tensorkeep policy clear RUN` has one follow the project's."
            )
    return list(groups.values())


def some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (" and others" if names[5:] else "")
