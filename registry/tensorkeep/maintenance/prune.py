"""Applying policies. A plan is advice: the transaction that trashes plans again."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tensorkeep.catalog import runs, space, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance import collect
from tensorkeep.maintenance.protection import NO_ANSWER, Ask, Protection
from tensorkeep.maintenance.survey import Unit, survey
from tensorkeep.records import Decision, Plan
from tensorkeep.refs import Target
from tensorkeep.retention.planning import absent_metric
from tensorkeep.retention.policy import Keep
from tensorkeep.vault.vault import Vault


def _leaving(plan: Plan) -> list[str]:
    return [each.checkpoint.id for each in (*plan.removed, *plan.slimmed)]


def _advise(
    vault: Vault, target: Target | None, keep: Keep | None, protection: Protection
) -> list[tuple[Unit, Plan]]:
    def look(tx: Tx) -> list[Unit]:
        protection.look(tx)
        return survey(tx, target, keep)

    units = vault.query(look)
    rows = {checkpoint_id: row for unit in units for checkpoint_id, row in unit.rows.items()}
    protection.consult(row for row in rows.values() if row.registered)
    while True:
        # A new protection can make `max_bytes` choose others, which must be asked about in turn.
        plans = [unit.plan(protection) for unit in units]
        if not protection.consult(rows[each] for plan in plans for each in _leaving(plan)):
            return list(zip(units, plans, strict=True))


def _joined(plans: Iterable[Plan], target: Target | None) -> Plan:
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


def _with_bytes(vault: Vault, plan: Plan) -> Plan:
    leaving = [each.checkpoint for each in (*plan.removed, *plan.slimmed)]
    if not leaving:
        return plan
    weights = {each.checkpoint.id for each in plan.removed}
    optimizers = {each.id for each in leaving if not each.slimmed}
    return replace(
        plan, bytes_freed=vault.query(lambda tx: space.freed_by(tx, weights, optimizers))
    )


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """A large plan is a million objects and no cycle, which Python would search again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def explain(vault: Vault, target: Target | None, keep: Keep | None, ask: Ask | None) -> Plan:
    """What `prune` would do. With no `ask`, by what MLflow said last."""
    plan = _joined((plan for _, plan in _advise(vault, target, keep, Protection(ask))), target)
    return _with_bytes(vault, plan)


def prune(vault: Vault, target: Target | None, keep: Keep | None, ask: Ask) -> Plan:
    """Move what the policies do not keep to the trash, for its full time."""
    protection = Protection(ask)
    advised = _advise(vault, target, keep, protection)
    plans = (
        _apply(vault, unit, _joined([advice], target), keep, protection) for unit, advice in advised
    )
    return _with_bytes(vault, _joined(plans, target))


def routine(vault: Vault, run: Target, ask: Ask) -> list[str]:
    """The pruning after a save, which frees what it removed before. Returns its warnings."""
    protection = Protection(ask)
    warnings = []
    for unit, advice in _advise(vault, run, None, protection):
        warnings += _apply(vault, unit, advice, None, protection, routine=run).warnings
    collect.after_routine(vault, run, ask)
    return warnings


def _apply(
    vault: Vault,
    unit: Unit,
    advice: Plan,
    keep: Keep | None,
    protection: Protection,
    routine: Target | None = None,
) -> Plan:
    advised = set(_leaving(advice))
    unstamped = unit.keep and any(run.pruned_under != unit.version for run, _ in unit.members)
    if not (advised or protection.news(unit.rows.values()) or (unstamped and keep is None)):
        return advice

    def change(tx: Tx) -> Plan:
        protection.look(tx)
        units = survey(tx, unit.scope, keep)
        plans = [
            _trash(tx, each, advised, protection, routine)
            for each in units
            if each.scope == unit.scope
        ]
        return _joined(plans, None)

    return vault.changed(change)


def _trash(
    tx: Tx, unit: Unit, advised: set[str], protection: Protection, routine: Target | None
) -> Plan:
    plan, rows = unit.plan(protection), unit.rows
    protection.remember(tx, rows.values())

    def certain(each: Decision) -> bool:
        return each.checkpoint.id in advised and protection.allows(rows[each.checkpoint.id])

    late = [
        Decision(d.checkpoint, ("left for the next pruning",))
        for d in plan.removed
        if not certain(d)
    ]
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
    for run, saved in unit.members:
        settled = unit.version is not None and run.pruned_under == unit.version
        for part in parts:
            trash.put(tx, part, by_run[run.name, part], routine=settled and run.target == routine)
        # Until a policy has had its full effect once, what it removes gets the full time.
        if unit.keep and unit.version and not settled and complete:
            waiting = absent_metric([row.checkpoint for row in saved], unit.keep)
            if not waiting and not any(protection.registered(row) == NO_ANSWER for row in saved):
                runs.update(tx, run.id, pruned_under=unit.version)
    return done
