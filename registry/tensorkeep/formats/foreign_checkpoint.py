"""Load the checkpoints that discovery found, taking steps and metrics from names and contents."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkeep import configs
from tensorkeep.errors import InvalidInputError
from tensorkeep.formats.budget import UnreadableError, reading
from tensorkeep.formats.content_facts import digests, embedded_config, facts
from tensorkeep.formats.discovery import Candidate
from tensorkeep.formats.reader import Contents, read
from tensorkeep.refs import MAX_METRIC_NAME

_LATEST = 2**33
"""The year 2242: a date that every library can still hold."""


@dataclass(frozen=True)
class ForeignCheckpoint:
    """A checkpoint that has been read. `step` is None if nothing says which it is."""

    state: dict[Any, Any]
    digests: list[str]
    step: int | None
    metrics: dict[str, float]
    config: dict[Any, Any]
    inert: list[str]
    created: float


def load(candidate: Candidate) -> ForeignCheckpoint:
    contents = read(candidate.path)
    step, metrics = _step_and_metrics(candidate, contents)
    try:
        config = configs.plain(embedded_config(contents.state))
    except InvalidInputError:  # It is too large for a config, but remains in the state.
        config = {}
    created = _modified(candidate.path)
    inert = sorted(contents.inert)
    return ForeignCheckpoint(
        contents.state, digests(contents.state), step, metrics, config, inert, created
    )


def in_order(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sort by step. Those without one come last, so that best.pt is known as a copy."""

    def position(candidate: Candidate) -> tuple[Any, ...]:
        named = candidate.hints
        try:
            step, _ = _step_and_metrics(candidate, read(candidate.path, skim=True))
            modified = _modified(candidate.path)
        except UnreadableError:  # Reported when it is loaded.
            return ()
        batch = math.inf if named.batch is None else named.batch
        by_name = named.last, named.position is None, named.position, batch
        return step is None, step, by_name, modified, candidate.path

    return sorted(candidates, key=position)


def config_of(files: list[Path]) -> dict[Any, Any]:
    """Read a run's config: one YAML file is the whole, and several are a section each."""
    loaded = {path.stem: configs.plain(configs.load_config(path)) for path in files}
    return next(iter(loaded.values())) if len(loaded) == 1 else loaded


def _step_and_metrics(
    candidate: Candidate, contents: Contents
) -> tuple[int | None, dict[str, float]]:
    inside, named = facts(contents, candidate.path.name), candidate.hints
    choices = (inside.step, named.step, inside.epoch, named.position)
    metrics = {
        name: value
        for name, value in (named.metrics | inside.metrics).items()
        if name.isprintable() and len(name) <= MAX_METRIC_NAME
    }
    return next((step for step in choices if step is not None), None), metrics


def _modified(path: Path) -> float:
    with reading():
        # A time in the future is not moved to the present, so retention can see that it is wrong.
        return min(max(path.stat().st_mtime, 1), _LATEST)
