"""From a policy and the facts about some runs to the fate of each checkpoint."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tensorkeep.records import Checkpoint, Decision, Plan
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.policy import Keep, format_size, parse_duration, parse_size, rankings
from tensorkeep.retention.rules import all_rules, best_rules


@dataclass(frozen=True)
class RunFacts:
    name: str
    saved: Sequence[Checkpoint]
    """Oldest first, and not empty."""
    last_write: datetime
    with_optimizer: Collection[str] = ()
    protected: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By checkpoint id, why no rule may touch it."""


@dataclass
class _Fates:
    """A plan in the making. Checkpoints are named by id."""

    kept: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    removed: dict[str, str] = field(default_factory=dict)
    slimmed: dict[str, str] = field(default_factory=dict)
    spared: set[str] = field(default_factory=set)
    """What `max_bytes` must leave."""
    warnings: list[str] = field(default_factory=list)


def keep_all(run: RunFacts, reason: str) -> Plan:
    return Plan([Decision(c, (reason, *run.protected.get(c.id, ()))) for c in run.saved])


def plan(runs: Sequence[RunFacts], keep: Keep, now: datetime, ledger: Ledger | None = None) -> Plan:
    """`max_bytes` applies to the runs together, and needs the `ledger` of their target."""
    fates = _Fates()
    for run in runs:
        _judge(run, keep, now, fates)
    if keep.max_bytes and ledger:
        _fit(runs, parse_size(keep.max_bytes), ledger, fates)
    result = Plan(warnings=fates.warnings)
    for checkpoint in (each for run in runs for each in run.saved):
        if checkpoint.id in fates.removed:
            result.removed.append(Decision(checkpoint, (fates.removed[checkpoint.id],)))
            continue
        result.kept.append(Decision(checkpoint, tuple(fates.kept[checkpoint.id])))
        if checkpoint.id in fates.slimmed:
            result.slimmed.append(Decision(checkpoint, (fates.slimmed[checkpoint.id],)))
    return result


def _judge(run: RunFacts, keep: Keep, now: datetime, fates: _Fates) -> None:
    idle = keep.idle is not None and now - run.last_write >= parse_duration(keep.idle, "idle")
    best = {each.id for rule in best_rules(keep) for each, _ in rule.keeps(run.saved)}
    for rule in best_rules(keep) if idle else all_rules(keep):
        for checkpoint, reason in rule.keeps(run.saved):
            fates.kept[checkpoint.id].append(reason)
    latest = run.saved[-1].id
    if not (idle and best) and latest not in fates.kept:
        fates.kept[latest].append("latest")
    ruled = [each.id for each in run.saved if each.id in fates.kept]
    for checkpoint_id, reasons in run.protected.items():
        fates.kept[checkpoint_id].extend(reasons)
    fates.spared.update(best, run.protected, [latest])

    if absent := absent_metric(run.saved, keep):
        seen = ", ".join(sorted(_metrics_seen(run.saved))) or "none"
        fates.warnings.append(
            f"No checkpoint of {run.name} has the metric {absent!r}, so nothing is removed from it "
            f"until one does. Metrics seen: {seen}."
        )
        for checkpoint in run.saved:
            fates.spared.add(checkpoint.id)
            fates.kept.setdefault(checkpoint.id, [f"no checkpoint has {absent} yet"])
        return
    why = f"the run has been idle for {keep.idle}" if idle else f"no rule of {keep!r} keeps it"
    fates.removed.update({each.id: why for each in run.saved if each.id not in fates.kept})
    if keep.optimizer_last:
        # One that stays only for a lease takes no place, or a read could cost another its state.
        whole = [each for each in ruled if each in run.with_optimizer]
        for checkpoint_id in whole[: -keep.optimizer_last]:
            if checkpoint_id not in run.protected:
                fates.slimmed[checkpoint_id] = f"older than optimizer_last={keep.optimizer_last}"


def _metrics_seen(saved: Sequence[Checkpoint]) -> set[str]:
    return {metric for checkpoint in saved for metric in checkpoint.metrics}


def absent_metric(saved: Sequence[Checkpoint], keep: Keep) -> str | None:
    """A `best` metric that no checkpoint has may be a typo, and the true best would be lost."""
    seen = _metrics_seen(saved)
    return next((each.metric for each in rankings(keep) if each.metric not in seen), None)


def _fit(runs: Sequence[RunFacts], limit: int, ledger: Ledger, fates: _Fates) -> None:
    for checkpoint_id in fates.removed:
        ledger.remove(checkpoint_id)
    for checkpoint_id in fates.slimmed:
        ledger.slim(checkpoint_id)
    for checkpoint in heapq.merge(*(run.saved for run in runs), key=lambda each: each.created):
        if ledger.total <= limit:
            return
        if checkpoint.id not in fates.spared and checkpoint.id not in fates.removed:
            fates.removed[checkpoint.id] = f"the oldest while over max_bytes={format_size(limit)}"
            ledger.remove(checkpoint.id)
    if ledger.total > limit:
        name = runs[0].name if len(runs) == 1 else f"{runs[0].saved[0].project}/"
        fates.warnings.append(
            f"{name} cannot fit in max_bytes={format_size(limit)}: what may not be removed "
            f"takes {format_size(ledger.total)}. Raise the limit, or unpin or remove by hand."
        )
