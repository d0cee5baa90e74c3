"""Which metrics and config keys are shown, and which end of each metric is the better one."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url
from tensorkeep_dashboard.components.markup import Html, concat, link, muted
from tensorkeep_dashboard.context import Context

Direction = Literal["min", "max"]
DIRECTIONS: tuple[Direction, ...] = ("min", "max")
_DEFAULT_METRICS = 2
_DEFAULT_KEYS = 3
_SAMPLED = 500
"""So many of the newest runs suggest config keys. Any other key can be typed."""


@dataclass(frozen=True)
class Metric:
    """`direction` is None until a policy or the user has said which end is better."""

    name: str
    direction: Direction | None
    standings: Mapping[str, tk.Standing]

    def of(self, run: tk.RunInfo) -> tk.Standing:
        return self.standings.get(run.id) or tk.Standing()

    def value(self, run: tk.RunInfo, direction: Direction | None) -> float | None:
        """The run's best in that direction, else its last. None in place of NaN."""
        value = self.of(run).best(direction) if direction else self.of(run).last
        return None if value is None or math.isnan(value) else value


@dataclass(frozen=True)
class Columns:
    metrics: list[Metric]
    keys: list[str]


def choose(
    context: Context,
    project: str | None,
    runs: Sequence[tk.RunInfo],
    ticked: Sequence[tk.RunInfo],
) -> Columns:
    """Draw the two choices, with defaults that suit these runs."""
    ruled = ruled_directions(context.registry.policies(project and f"{project}/"), runs)
    uses = Counter(name for run in (*runs, *ticked) for name in run.metrics.keys() | run.results)
    hints = {"val": 3, "test": 3, "loss": 2, "acc": 1, "dice": 1}

    def interest(name: str) -> tuple[bool, int, int]:
        return name in ruled, uses[name], sum(n for w, n in hints.items() if w in name.lower())

    ranked = sorted(sorted(uses), key=interest, reverse=True)
    names = _many("Metrics", "metric", sorted(uses), ranked[:_DEFAULT_METRICS])
    configs = [tk.flatten_config(run.config) for run in runs[:_SAMPLED]]
    offered = sorted({key for config in configs for key in config})
    keys = _many("Config", "key", offered, varied(configs)[:_DEFAULT_KEYS], accept_new_options=True)
    keys = [*dict.fromkeys(whole for key in keys for whole in _in_full(key, offered))]
    directions = ruled | _chosen_directions(ruled)
    return Columns([Metric(n, directions.get(n), context.standings(n)) for n in names], keys)


def _in_full(key: str, offered: list[str]) -> list[str]:
    """As in a filter, `lr` stands for `optimizer.lr` too."""
    longer = [] if key in offered else [each for each in offered if each.endswith(f".{key}")]
    return longer or [key]


def _many(label: str, name: str, options: list[str], default: list[str], **style: Any) -> list[str]:
    if default and name not in st.query_params:
        st.query_params[name] = default
    chosen = [*dict.fromkeys(url.values(name) or ())]
    options = [*dict.fromkeys([*options, *chosen])]
    st.multiselect(label, options, placeholder="None", **url.bind(name, chosen), **style)
    return chosen


def varied(configs: Sequence[Mapping[str, object]]) -> list[str]:
    """The keys whose values differ. Text that no two runs share, such as a path, comes last."""
    values: dict[str, list[object]] = defaultdict(list)
    for config in configs:
        for key, value in config.items():
            values[key].append(value)
    counts = {key: len({*map(records.comparable, each)}) for key, each in values.items()}

    def dullness(key: str) -> tuple[bool, bool, int]:
        unique = counts[key] == len(values[key]) and isinstance(values[key][0], str)
        return unique, "seed" in key.lower(), -len(values[key])

    return sorted((key for key, count in counts.items() if count > 1), key=dullness)


def ruled_directions(
    policies: Mapping[str, tk.Keep], runs: Sequence[tk.RunInfo]
) -> dict[str, Direction]:
    """What the `best` rules of these runs and their projects say, where they agree."""
    targets = {run.ref for run in runs} | {f"{run.project}/" for run in runs}
    given = {keep.best or () for target, keep in policies.items() if target in targets}
    rules = {rule for best in given for rule in ([best] if isinstance(best, str) else best)}
    disputed = {rule[:-4] for rule in rules if {f"{rule[:-3]}{d}" for d in DIRECTIONS} <= rules}
    return _parsed([rule for rule in rules if rule[:-4] not in disputed])


def _parsed(rules: Sequence[str]) -> dict[str, Direction]:
    return {rule[:-4]: end for rule in rules for end in DIRECTIONS if rule.endswith(f":{end}")}


def _chosen_directions(ruled: Mapping[str, Direction]) -> dict[str, Direction]:
    chosen = _parsed(st.query_params.get_all("best"))
    kind, _, name = url.get("sort").partition(":")
    if kind == "best" and name not in ruled:  # Whoever sorts by the best wants it on top.
        chosen.setdefault(name, "max" if url.get("order") == "down" else "min")
    return chosen


def direction_links(metric: Metric) -> Html:
    """Each end as a link that makes it the better one, and sorts by it."""
    others = [rule for rule in st.query_params.get_all("best") if rule[:-4] != metric.name]
    sorted_by = url.get("order", "up") if url.get("sort") == f"best:{metric.name}" else None

    def end(direction: Direction) -> Html:
        current = direction == metric.direction
        order, back = ("up", "down") if direction == "min" else ("down", "up")
        address = url.here(
            best=[*others, f"{metric.name}:{direction}"],
            sort=f"best:{metric.name}",
            order=back if current and sorted_by == order else order,
            page=None,
        )
        return link(
            address,
            direction,
            arrow(sorted_by) if current else None,
            style="end.chosen" if current else "end",
            title=f"The {'lowest' if direction == 'min' else 'highest'} {metric.name} is the best",
        )

    return concat(end("min"), muted(" · "), end("max"))


def arrow(order: str | None) -> str | None:
    return {"up": " ↑", "down": " ↓"}.get(order or "")
