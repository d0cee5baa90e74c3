"""The rules that keep checkpoints. Each takes one run's, oldest first, and gives its reasons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tensorkeep.records import Checkpoint
from tensorkeep.refs import Ranking
from tensorkeep.retention.policy import Keep, parse_duration, rankings

Reasons = Iterator[tuple[Checkpoint, str]]


class Rule(Protocol):
    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons: ...


def ranked(saved: Sequence[Checkpoint], ranking: Ranking) -> list[Checkpoint]:
    """Best first. NaN and missing values have no place; on a tie the earlier comes first."""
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
        newest, span = max(each.created for each in saved), parse_duration(self.span, "within")
        for checkpoint in saved:
            if newest - checkpoint.created <= span:
                yield checkpoint, f"within {self.span} of the newest"


@dataclass(frozen=True)
class Calendar:
    unit: Literal["day", "week"]
    count: int

    def keeps(self, saved: Sequence[Checkpoint]) -> Reasons:
        # Day 1 of the ordinal calendar was a Monday, so these spans of seven are ISO weeks.
        days, form = (1, "%Y-%m-%d") if self.unit == "day" else (7, "%G-W%V")
        by_time = sorted(saved, key=lambda each: each.created)
        newest = {(each.created.toordinal() - 1) // days: each for each in by_time}
        for checkpoint in list(newest.values())[-self.count :]:
            yield checkpoint, f"newest of {self.unit} {checkpoint.created.strftime(form)}"


def best_rules(keep: Keep) -> list[Rule]:
    return [Best(ranking, keep.top) for ranking in rankings(keep)]


def all_rules(keep: Keep) -> list[Rule]:
    rules: list[Rule | None] = [
        Last(keep.last) if keep.last else None,
        *best_rules(keep),
        Every(keep.every) if keep.every else None,
        Within(str(keep.within)) if keep.within else None,
        Calendar("day", keep.daily) if keep.daily else None,
        Calendar("week", keep.weekly) if keep.weekly else None,
    ]
    return [rule for rule in rules if rule]
