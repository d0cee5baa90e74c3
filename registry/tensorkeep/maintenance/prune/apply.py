"""Applying policies. A plan is advice: the transaction that trashes plans again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from tensorkeep.catalog import policies, runs, space, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.cycles import without_cycle_collection
from tensorkeep.errors import NotFoundError
from tensorkeep.maintenance.gc import after_routine
from tensorkeep.maintenance.protection import NO_ANSWER, Ask, Protection
from tensorkeep.maintenance.prune import attachments
from tensorkeep.maintenance.prune.groups import RunGroup, find_groups, outranked
from tensorkeep.maintenance.prune.pace import Pace
from tensorkeep.records import Decision, Plan
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.planner import absent_metric, aged_at_once
from tensorkeep.retention.policy import Keep, check_fits, from_rules

_LATE = "left for the next pruning"
_ROUTINE_ROUNDS = 3


def leaving(plan: Plan) -> list[str]:
    return [each.checkpoint.id for each in (*plan.removed, *plan.slimmed)]


def advise(
    repo: Repository, find: Callable[[Tx], list[RunGroup]], protection: Protection
) -> list[tuple[RunGroup, Plan]]:
    """Plan outside the gate, and ask MLflow about all that the plans would remove or slim."""

    def look(tx: Tx) -> list[RunGroup]:
        protection.look(tx)
        return find(tx)

    groups = repo.query(look)
    rows = {checkpoint_id: row for group in groups for checkpoint_id, row in group.rows.items()}
    protection.consult(row for row in rows.values() if row.registered)
    while True:
        # A new protection can make `max_bytes` choose others, which must be asked about in turn.
        plans = [group.plan(protection) for group in groups]
        if not protection.consult(rows[each] for plan in plans for each in leaving(plan)):
            return list(zip(groups, plans, strict=True))


def joined(plans: Iterable[Plan], target: Target | None) -> Plan:
    """The plans as one, without the decisions about runs other than the target."""

    def within(decisions: list[Decision]) -> list[Decision]:
        if target is None or target.run is None:
            return decisions
        return [each for each in decisions if each.checkpoint.run == target.run]

    whole = Plan()
    for plan in plans:
        whole.kept.extend(within(plan.kept))
        whole.removed.extend(within(plan.removed))
        whole.slimmed.extend(within(plan.slimmed))
        whole.warnings.extend(plan.warnings)
    return whole


def with_bytes(repo: Repository, plan: Plan) -> Plan:
    going = [each.checkpoint for each in (*plan.removed, *plan.slimmed)]
    if not (going or plan.attachments):
        return plan
    weights = {each.checkpoint.id for each in plan.removed}
    weights |= {each.attachment.id for each in plan.attachments}
    optimizers = {each.id for each in going if not each.slimmed}
    return replace(plan, bytes_freed=repo.query(lambda tx: space.freed_by(tx, weights, optimizers)))


@without_cycle_collection()
def explain(repo: Repository, target: Target | None, keep: Keep | None, ask: Ask | None) -> Plan:
    """What `prune` would do. Without `ask`, it goes by MLflow's last stored answers."""
    check_fits(keep, target)
    advised = advise(repo, partial(find_groups, target=target, keep=keep), Protection(ask))
    plan = joined((plan for _, plan in advised), target)
    removed = {each.checkpoint.id for each in plan.removed}
    plan.attachments.extend(attachments.explain(repo, target, keep, removed))
    return with_bytes(repo, plan)


def prune(
    repo: Repository,
    target: Target | None,
    keep: Keep | None,
    ask: Ask,
    among: Collection[int] | None = None,
) -> Plan:
    """Move what the policies do not keep to the trash, for its full time."""
    check_fits(keep, target)
    protection = Protection(ask)
    advised = advise(repo, partial(find_groups, target=target, keep=keep, among=among), protection)
    plans = (
        _apply(repo, group, joined([advice], target), keep, protection) for group, advice in advised
    )
    plan = joined(plans, target)
    plan.attachments.extend(attachments.prune(repo, target, keep, protection))
    return with_bytes(repo, plan)


def routine(
    repo: Repository,
    run_id: int,
    ask: Ask,
    at_source: Collection[str] = (),
    pace: Pace | None = None,
) -> list[str]:
    """Prune a run after a save, and free what earlier prunings removed. Returns the warnings."""

    def look(tx: Tx) -> tuple[runs.RunRow, policies.StoredPolicy | None]:
        run = runs.by_id(tx, run_id)
        return run, policies.governing(tx, run.target)

    (run, stored), pace = repo.query(look), pace or Pace()
    warnings: list[str] = []
    try:
        if stored and pace.is_due(stored.version):
            saves = pace.saves
            done, warnings = _prune_run(repo, run, ask, at_source)
            # Runs that share a limit would put each other's surplus in the trash for a whole day.
            pace.planned = 0 if stored.bounds_project else len(done.kept)
            pace.version = stored.version
            pace.saves -= saves
    except NotFoundError:
        if repo.query(lambda tx: runs.by_id(tx, run_id)).target == run.target:
            raise
        return routine(repo, run_id, ask, at_source, pace)  # It was renamed meanwhile.
    after_routine(repo, run.target, ask)
    return list(dict.fromkeys(warnings))


def _prune_run(
    repo: Repository, run: runs.RunRow, ask: Ask, at_source: Collection[str]
) -> tuple[Plan, list[str]]:
    """Returns the last plan, and the warnings of all."""
    warnings = []
    # Sending a checkpoint to MLflow voids the answer about it. Ask again now, since there may be
    # no later save to prune after.
    for _ in range(_ROUTINE_ROUNDS):
        protection = Protection(ask, at_source)
        advised = advise(repo, partial(find_groups, target=run.target), protection)
        done = joined((_apply(repo, *each, None, protection, run.target) for each in advised), None)
        warnings += done.warnings
        if not any(_LATE in each.reasons for each in done.kept):
            break
    attachments.prune(repo, run.target, None, protection, run.pruned_under)
    return done, warnings


def after_finish(repo: Repository, run_id: int, ask: Ask) -> None:
    """Apply the project's `best_runs` to its other runs. This one's script may yet load from it."""

    def look(tx: Tx) -> tuple[Target, set[int]]:
        project = Target(runs.by_id(tx, run_id).project)
        stored = policies.governing(tx, project)
        if not (stored and "best_runs" in stored.rules):
            return project, set()
        return project, outranked(tx, project, from_rules(stored.rules)).keys() - {run_id}

    project, losers = repo.query(look)
    if losers:
        prune(repo, project, None, ask, losers)


def _apply(
    repo: Repository,
    group: RunGroup,
    advice: Plan,
    keep: Keep | None,
    protection: Protection,
    routine: Target | None = None,
) -> Plan:
    """Carry out a group's plan in the gate. `routine` is the run whose save led to this."""
    advised = set(leaving(advice))
    unstamped = group.keep and any(run.pruned_under != group.version for run, _ in group.members)
    if not (advised or protection.news(group.rows.values()) or (unstamped and keep is None)):
        return advice

    def change(tx: Tx) -> Plan:
        protection.look(tx)
        found = (
            find_groups(tx, group.scope, keep, group.among) if _is_there(tx, group.scope) else []
        )
        groups = [each for each in found if each.scope == group.scope]
        return joined([carry_out(tx, each, advised, protection, routine) for each in groups], None)

    return repo.changed(change)


def _is_there(tx: Tx, scope: Target) -> bool:
    """It may have been renamed or removed since the advice."""
    return bool(runs.find(tx, scope))


def carry_out(
    tx: Tx, group: RunGroup, advised: set[str], protection: Protection, routine: Target | None
) -> Plan:
    """Plan again, and trash what was also `advised` before and is certainly unprotected."""
    plan, rows = group.plan(protection), group.rows
    protection.remember(tx, rows.values())

    def certain(each: Decision) -> bool:
        return each.checkpoint.id in advised and protection.allows(rows[each.checkpoint.id])

    late = [Decision(d.checkpoint, (_LATE,)) for d in plan.removed if not certain(d)]
    done = Plan(
        plan.kept + late, [*filter(certain, plan.removed)], [*filter(certain, plan.slimmed)]
    )
    done.warnings.extend(plan.warnings)
    parts: dict[trash.Part, list[Decision]] = {
        "checkpoint": done.removed,
        "optimizer": done.slimmed,
    }
    by_run = defaultdict(list)
    for part, decisions in parts.items():
        for each in decisions:
            by_run[each.checkpoint.run, part].append((rows[each.checkpoint.id], each.reasons[0]))
    complete = not late and len(done.slimmed) == len(plan.slimmed)
    for run, saved in group.members:
        settled = group.version is not None and run.pruned_under == group.version
        brief = settled and run.target == routine and run.id not in group.outranked
        removed = {row.checkpoint.id for row, _ in by_run[run.name, "checkpoint"]}
        checkpoints = [row.checkpoint for row in saved]
        if brief and group.keep and aged_at_once(checkpoints, removed, group.keep):
            brief = False
            done.warnings.append(
                f"After a long pause, within={group.keep.within!r} removed several checkpoints of "
                f"{run.target}: if the clock is wrong, `tensorkeep undelete` brings them back from "
                "the trash."
            )
        for part in parts:
            trash.put(tx, part, by_run[run.name, part], routine=brief)
        # Until a policy has had its full effect once, its removals get the full time in the trash.
        if group.keep and group.version and not settled and complete:
            waiting = absent_metric(checkpoints, group.keep)
            if not waiting and not any(protection.registered(row) == NO_ANSWER for row in saved):
                runs.update(tx, run.id, pruned_under=group.version)
    return done
