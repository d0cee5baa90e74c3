"""The runs that this process has open, so that it can read back what it has just given them."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorkeep.refs import Target, is_model_uri, parse_reference

if TYPE_CHECKING:
    from tensorkeep.training.owned_run import OwnedRun

OPEN: set["OwnedRun"] = set()
os.register_at_fork(after_in_child=OPEN.clear)


def _within(target: Target | None) -> Iterator["OwnedRun"]:
    for run in [*OPEN]:
        if target in (None, Target(run.target.project), run.target):
            yield run


def await_saves(target: Target | None) -> None:
    for run in _within(target):
        run.let_save_end()


def await_saves_for(ref: str) -> None:
    """Wait if a save could change what `ref` names. An id or a model's name cannot change so."""
    if OPEN and not is_model_uri(ref) and (reference := parse_reference(ref)).id is None:
        await_saves(reference.run)


def follow(target: Target) -> None:
    """Have the open runs of that name hear that they were renamed."""
    for run in _within(target):
        run.follow()


def flush_metrics(target: Target | None) -> None:
    for run in _within(target):
        run.recorder.flush(retry=True)
