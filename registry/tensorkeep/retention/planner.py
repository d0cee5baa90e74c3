"""From a policy and the facts about some runs to the fate of each checkpoint."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from tensorkeep.records import Checkpoint, Decision, Plan
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.policy import Keep, rankings
from tensorkeep.retention.rules import all_rules, best_rules, time_rules
from tensorkeep.retention.times import in_the_future
from tensorkeep.units import format_size, parse_duration, parse_size


@dataclass(frozen=True)
class RunFacts:
    """What planning needs to know of one run.

    Attributes:
        saved: Its checkpoints, oldest first. There is at least one.
        with_optimizer: The ids of those that still hold optimizer state.
        protected: By checkpoint id, the reasons why it may be neither removed nor slimmed.
        interrupted: Whether it was stopped half way, and may be waiting to resume.
        outranked: Why `best_runs` takes its checkpoints, if it does.
    """

    name: str
    saved: Sequence[Checkpoint]
    last_write: datetime
    with_optimizer: Collection[str] = ()
    protected: Mapping[str, Sequence[str]] = field(default_factory=dict)
    interrupted: bool = False
    outranked: str | None = None


@dataclass
class _Fates:
    """A plan in the making. Checkpoints are named by id."""

    kept: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    removed: dict[str, str] = field(default_factory=dict)
    slimmed: dict[str, str] = field(default_factory=dict)
    spared: set[str] = field(default_factory=set)
    """The checkpoints that `max_bytes` may not remove."""
    warnings: list[str] = field(default_factory=list)


def keep_all(run: RunFacts, reason: str) -> Plan:
    return Plan([Decision(c, (reason, *run.protected.get(c.id, ()))) for c in run.saved])


def plan(runs: Sequence[RunFacts], keep: Keep, now: datetime, ledger: Ledger | None = None) -> Plan:
    """Apply a policy to runs. `max_bytes` bounds them together, and needs their `ledger`."""
    fates = _Fates()
    for run in runs:
        if run.outranked:
            fates.kept.update({each: list(why) for each, why in run.protected.items()})
            fates.spared.update(run.protected)
            fates.removed |= {c.id: run.outranked for c in run.saved if c.id not in run.protected}
        else:
            _apply_rules(run, keep, now, fates)
    if keep.max_bytes and ledger:
        _apply_max_bytes(runs, parse_size(keep.max_bytes), ledger, fates)
    result = Plan(warnings=fates.warnings)
    for checkpoint in (each for run in runs for each in run.saved):
        if checkpoint.id in fates.removed:
            result.removed.append(Decision(checkpoint, (fates.removed[checkpoint.id],)))
            continue
        result.kept.append(Decision(checkpoint, tuple(fates.kept[checkpoint.id])))
        if checkpoint.id in fates.slimmed:
            result.slimmed.append(Decision(checkpoint, (fates.slimmed[checkpoint.id],)))
    return result


def fingerprint(plan: Plan) -> str:
    """Equal for two plans that remove and slim the same things."""
    changes = [f"remove {each.checkpoint.id}" for each in plan.removed]
    changes += [f"slim {each.checkpoint.id}" for each in plan.slimmed]
    changes += [f"remove {each.attachment.id}" for each in plan.attachments]
    return hashlib.sha256("\n".join(sorted(changes)).encode()).hexdigest()


def _apply_rules(run: RunFacts, keep: Keep, now: datetime, fates: _Fates) -> None:
    idle = keep.idle is not None and now - run.last_write >= parse_duration(keep.idle, "idle")
    best = {each.id for rule in best_rules(keep) for each, _ in rule.keeps(run.saved)}
    for rule in best_rules(keep) if idle else all_rules(keep, now):
        for checkpoint, reason in rule.keeps(run.saved):
            fates.kept[checkpoint.id].append(reason)
    latest = run.saved[-1].id
    if not (idle and best) and latest not in fates.kept:
        fates.kept[latest].append("latest")
    elif run.interrupted and latest not in fates.kept:
        fates.kept[latest].append("latest of an interrupted run")
    kept_by_rules = [each.id for each in run.saved if each.id in fates.kept]
    for checkpoint_id, reasons in run.protected.items():
        fates.kept[checkpoint_id].extend(reasons)
    fates.spared.update(best, run.protected, [latest])

    if time_rules(keep) and (ahead := [each for each in run.saved if in_the_future(each, now)]):
        fates.warnings.append(
            f"A clock is wrong, or was, for {run.name}: step {ahead[-1].step} is dated "
            f"{ahead[-1].created:%Y-%m-%d %H:%M} UTC, and it is {now:%Y-%m-%d %H:%M} now. What is "
            "dated in the future stays, and ages no other. Check the clocks of the hosts."
        )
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
        # Only what the rules keep is counted. If a leased checkpoint counted too, reading it could
        # make another one lose its optimizer's state.
        whole = [each for each in kept_by_rules if each in run.with_optimizer]
        for checkpoint_id in whole[: -keep.optimizer_last]:
            if checkpoint_id not in run.protected:
                fates.slimmed[checkpoint_id] = f"older than optimizer_last={keep.optimizer_last}"


def _metrics_seen(saved: Sequence[Checkpoint]) -> set[str]:
    return {metric for checkpoint in saved for metric in checkpoint.metrics}


def absent_metric(saved: Sequence[Checkpoint], keep: Keep) -> str | None:
    """Find a `best` metric that no checkpoint has. If it is a typo, pruning would lose the best."""
    seen = _metrics_seen(saved)
    return next((each.metric for each in rankings(keep) if each.metric not in seen), None)


def aged_at_once(saved: Sequence[Checkpoint], removed: Collection[str], keep: Keep) -> bool:
    """Whether `within` removes several checkpoints after one long pause, as if a clock jumped."""
    gone = [place for place, each in enumerate(saved) if each.id in removed]
    if not keep.within or len(gone) < 2:
        return False
    span = parse_duration(keep.within, "within")
    return any(b.created - a.created > span for a, b in pairwise(saved[gone[-1] :]))


def _apply_max_bytes(runs: Sequence[RunFacts], limit: int, ledger: Ledger, fates: _Fates) -> None:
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
