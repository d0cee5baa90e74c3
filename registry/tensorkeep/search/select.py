"""Which runs a `where` lets through, and the order that a `sort` puts them in."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, get_args

from tensorkeep.configs import flatten_config
from tensorkeep.errors import NotFoundError
from tensorkeep.metrics.standing import Standing
from tensorkeep.records import RunStatus
from tensorkeep.refs import Ranking, nearest
from tensorkeep.search.conditions import Condition, number


class Outline(NamedTuple):
    """What is known of a run without looking at its metrics."""

    id: int
    project: str
    name: str
    status: RunStatus
    config: dict[Any, Any]
    tags: dict[str, str]
    note: str | None


Column = dict[int, list[Any]]
"""What a key stands for, by the id of each run that has it. `lr` may be several config values."""


class Search:
    """A key means the same for all runs: the first kind of thing that any of them has by it."""

    def __init__(
        self,
        runs: Sequence[Outline],
        standings: Callable[[str], Mapping[int, Standing]],
        metrics: Callable[[], Iterable[str]],
    ) -> None:
        self._runs, self._standings, self._metrics = runs, cache(standings), metrics

    def select(
        self, where: Sequence[Condition], sort: Ranking | None
    ) -> list[tuple[Outline, float | None]]:
        """The runs with their scores. Those without one come last, and ties stay in order."""
        found = self._runs
        for condition in where if found else ():
            ids = self._passing(condition)
            found = [run for run in found if run.id in ids]
        if not (sort and self._runs):
            return [(run, None) for run in found]
        scores, sign = self._scores(sort), 1 if sort.direction == "min" else -1
        ranked = sorted((r for r in found if r.id in scores), key=lambda r: sign * scores[r.id])
        return [(r, scores.get(r.id)) for r in (*ranked, *(r for r in found if r.id not in scores))]

    def _passing(self, condition: Condition) -> set[int]:
        key = condition.key
        if key == "status" and condition.value.casefold() not in get_args(RunStatus):
            hint = nearest(condition.value, get_args(RunStatus), "statuses")
            raise NotFoundError(f"No run can have the status {condition.value!r}. {hint}")
        kinds = self._status, self._config, self._metric, self._tag, self._own
        kind, column = self._first(key, kinds)
        text = kind in (self._tag, self._own)
        return {
            run_id
            for run_id, values in column.items()
            if any(condition.accepts(value, as_text=text) for value in values)
        }

    def _scores(self, sort: Ranking) -> dict[int, float]:
        def best(key: str) -> Column:
            return self._metric(f"{key}:{sort.direction}")

        _, column = self._first(sort.metric, (best, self._config, self._tag))
        pick = min if sort.direction == "min" else max
        numbers = {i: [x for x in map(number, each) if x is not None] for i, each in column.items()}
        return {run_id: pick(values) for run_id, values in numbers.items() if values}

    def _first(self, key: str, kinds: Iterable[Callable[[str], Column]]) -> tuple[object, Column]:
        for kind in kinds:
            if column := kind(key):
                return kind, column
        known = {"status", "name", "project", *self._metrics()}
        known.update(name for config in self._configs.values() for name in config)
        known.update(f"tags.{name}" for run in self._runs for name in run.tags)
        hint = nearest(re.sub(r"^(config|metrics)\.|:(min|max)$", "", key), known, "keys")
        raise NotFoundError(f"No run has a config key, tag or metric {key!r}. {hint}")

    def _status(self, key: str) -> Column:
        return {run.id: [run.status] for run in self._runs} if key == "status" else {}

    def _own(self, key: str) -> Column:
        name = key.removeprefix("run.")
        return {r.id: [getattr(r, name)] for r in self._runs} if name in ("name", "project") else {}

    @cached_property
    def _configs(self) -> dict[int, dict[str, Any]]:
        return {run.id: flatten_config(run.config) for run in self._runs}

    def _config(self, key: str) -> Column:
        """A whole dotted key, else its end: `lr` stands for `optimizer.lr` too."""
        if key.startswith(("tags.", "metrics.")):
            return {}
        known = set[str]().union(*self._configs.values())
        whole = known & {key} or known & {key.removeprefix("config.")}
        names = whole or [n for n in known if n.endswith(f".{key.removeprefix('config.')}")]
        found = ((i, [flat[n] for n in names if n in flat]) for i, flat in self._configs.items())
        return {run_id: values for run_id, values in found if values} if names else {}

    def _tag(self, key: str) -> Column:
        name = key.removeprefix("tags.")
        return {run.id: [run.tags[name]] for run in self._runs if name in run.tags}

    def _metric(self, key: str) -> Column:
        """Its last value; or with `:min` or `:max`, its best."""
        for name in dict.fromkeys([key, key.removeprefix("metrics.")]):
            metric, _, end = name.rpartition(":")
            if end in ("min", "max") and (found := self._standings(metric)):
                return {i: [s.low if end == "min" else s.high] for i, s in found.items()}
            if found := self._standings(name):
                return {i: [standing.last] for i, standing in found.items()}
        return {}
