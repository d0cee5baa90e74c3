"""Which runs a `where` lets through, and the order that a `sort` puts them in."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, get_args

from tensorkeep.configs import flatten_config
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import RunStatus, Standing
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


def _values(column: Column) -> Iterator[Any]:
    return (value for values in column.values() for value in values)


class Search:
    """A key means the same for all runs: the first kind of thing by that name that suits."""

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
        column, text = self._meaning(condition)
        if re.fullmatch(r"\[.*,.*\]", condition.value) and not any(
            str(value).startswith(("[", "(")) for value in _values(column)
        ):
            raise InvalidInputError(
                f"No run's {key} is a list, and {condition.value:.80} does not mean any of these. "
                "To leave out several values, give a condition with != for each."
            )
        return {
            run_id
            for run_id, values in column.items()
            if any(condition.accepts(value, as_text=text) for value in values)
        }

    def _meaning(self, condition: Condition) -> tuple[Column, bool]:
        """What the key stands for, and whether that is text.

        A config often has a `loss` or a `model.name`. Neither may hide the metric from `loss<1`,
        or the run's own name from `name!=trial_7`.
        """
        first = None
        for kind in (self._status, self._config, self._metric, self._tag, self._own):
            if column := kind(condition.key):
                text = kind in (self._status, self._tag, self._own)
                if kind == self._status or any(
                    condition.suits(value, as_text=text) for value in _values(column)
                ):
                    return column, text
                first = first or (column, text)
        if first is None:
            raise self._unknown(condition.key)
        return first

    def _scores(self, sort: Ranking) -> dict[int, float]:
        key, pick = sort.metric, min if sort.direction == "min" else max

        def scores(column: Column) -> dict[int, float]:
            found = {i: [x for x in map(number, xs) if x is not None] for i, xs in column.items()}
            return {run_id: pick(values) for run_id, values in found.items() if values}

        if column := self._metric(str(sort)):
            return scores(column)
        columns = self._config(key), self._tag(key), self._status(key), self._own(key)
        if found := scores(columns[0]) or scores(columns[1]):
            return found
        if not any(columns):
            raise self._unknown(key)
        metrics = {*self._metrics()}
        hint = f" {nearest(key, metrics, 'metrics')}" if metrics else ""
        raise NotFoundError(f"No run has a number for {key!r}, so it cannot rank them.{hint}")

    def _unknown(self, key: str) -> NotFoundError:
        known = {"status", "name", "project", *self._metrics()}
        known.update(name for config in self._configs.values() for name in config)
        known.update(f"tags.{name}" for run in self._runs for name in run.tags)
        hint = nearest(re.sub(r"^(config|metrics)\.|:(min|max)$", "", key), known, "keys")
        return NotFoundError(f"No run has a config key, tag or metric {key!r}. {hint}")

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
