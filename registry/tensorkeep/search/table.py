"""Runs as flat rows, for a DataFrame or a CSV file."""

from collections.abc import Sequence
from typing import Any

from tensorkeep.configs import flatten_config
from tensorkeep.records import RunInfo
from tensorkeep.refs import parse_ranking

_OWN = (
    "project",
    "name",
    "status",
    "created",
    "updated",
    "last_step",
    "checkpoints",
    "size",
    "note",
)


def rows(runs: Sequence[RunInfo], sort: str | None) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns, which are named as `where` names them, and a row for each run."""
    score = [] if sort is None else [str(parse_ranking(sort))]
    parts = [
        {
            "tags": run.tags,
            "config": flatten_config(run.config),
            "metrics": run.results | run.metrics,
        }
        for run in runs
    ]
    columns = [*_OWN, *score]
    for kind in ("tags", "config", "metrics"):
        columns += (f"{kind}.{name}" for name in {name: 0 for each in parts for name in each[kind]})
    found = [
        {name: getattr(run, name) for name in _OWN}
        | {f"{kind}.{name}": x for kind, values in each.items() for name, x in values.items()}
        | dict.fromkeys(score, run.score)
        for run, each in zip(runs, parts, strict=True)
    ]
    return [*dict.fromkeys(columns)], found
