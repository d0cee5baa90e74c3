"""Retention rules. Each takes a run's checkpoints, oldest first, and says why it keeps some."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol

from tensorkeep.records import Checkpoint
from tensorkeep.refs import Ranking
from tensorkeep.retention.policy import Keep, rankings
from tensorkeep.retention.times import in_the_future, latest_possible
from tensorkeep.units import parse_duration

Reasons = Iterator[tuple[Checkpoint, str]]


class Rule(Protocol):
    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons: ...


def ranked(saved: Sequence[Checkpoint], ranking: Ranking) -> list[Checkpoint]:
    """Sort best first, leaving out NaN and missing values. On a tie the earlier comes first."""
    metric, sign = ranking.metric, 1 if ranking.direction == "min" else -1
    scored = [each for each in saved if not math.isnan(each.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda each: sign * each.metrics[metric])


@dataclass(frozen=True)
class Last:
    count: int

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        for place, checkpoint in zip(range(1, self.count + 1), reversed(saved), strict=False):
            yield checkpoint, f"last {place} of {self.count}"


@dataclass(frozen=True)
class Best:
    ranking: Ranking
    top: int

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        metric = self.ranking.metric
        for place, checkpoint in enumerate(ranked(saved, self.ranking)[: self.top], start=1):
            which = "best" if self.top == 1 else f"best {place} of {self.top} by"
            yield checkpoint, f"{which} {metric} ({checkpoint.metrics[metric]:.4g})"


@dataclass(frozen=True)
class Every:
    steps: int

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        firsts = {each.step // self.steps * self.steps: each for each in reversed(saved)}
        for start, checkpoint in firsts.items():
            yield checkpoint, f"first in steps {start}–{start + self.steps - 1}"


@dataclass(frozen=True)
class Within:
    span: str

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        span = parse_duration(self.span, "within")
        for checkpoint, time in zip(saved, latest_possible(saved), strict=True):
            if saved[-1].created - time <= span:
                yield checkpoint, f"within {self.span} of the newest"


@dataclass(frozen=True)
class Calendar:
    """Keeps the newest checkpoint of each of the last `count` days or weeks that have one."""

    unit: Literal["day", "week"]
    count: int

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        # Day 1 of the ordinal calendar was a Monday, so these spans of seven are ISO weeks.
        days, form = (1, "%Y-%m-%d") if self.unit == "day" else (7, "%G-W%V")
        kept: dict[str, tuple[Checkpoint, str]] = {}
        # If the times contradict the order of saving, it is unknown which clock was wrong. So keep
        # the newest both by the recorded times and by the corrected ones.
        for times in ([each.created for each in saved], latest_possible(saved)):
            by_time = sorted(zip(times, saved, strict=True), key=lambda pair: pair[0])
            newest = {(time.toordinal() - 1) // days: (time, each) for time, each in by_time}
            for time, each in list(newest.values())[-self.count :]:
                kept.setdefault(each.id, (each, f"newest of {self.unit} {time.strftime(form)}"))
        yield from kept.values()


@dataclass(frozen=True)
class ByTime:
    """Keeps checkpoints that are dated in the future, and applies `rules` to the others."""

    rules: Sequence[Rule]
    now: datetime

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        past = []
        for checkpoint in saved:
            if in_the_future(checkpoint, self.now):
                yield checkpoint, "dated in the future, so its age is unknown"
            else:
                past.append(checkpoint)
        for rule in self.rules:
            yield from rule.keeps(past)


def best_rules(keep: Keep) -> list[Rule]:
    return [Best(ranking, keep.top) for ranking in rankings(keep)]


def time_rules(keep: Keep) -> list[Rule]:
    rules: list[Rule | None] = [
        Within(str(keep.within)) if keep.within else None,
        Calendar("day", keep.daily) if keep.daily else None,
        Calendar("week", keep.weekly) if keep.weekly else None,
    ]
    return [rule for rule in rules if rule]


def all_rules(keep: Keep, now: datetime) -> list[Rule]:
    rules: list[Rule | None] = [
        Last(keep.last) if keep.last else None,
        *best_rules(keep),
        Every(keep.every) if keep.every else None,
        ByTime(timed, now) if (timed := time_rules(keep)) else None,
    ]
    return [rule for rule in rules if rule]
