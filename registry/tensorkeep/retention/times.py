"""Allowing for wrong clocks: a checkpoint is dated by the clock of the host that saved it."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import accumulate

from tensorkeep.records import Checkpoint
from tensorkeep.settings import CLOCK_SKEW_SECONDS


def in_the_future(checkpoint: Checkpoint, now: datetime) -> bool:
    return checkpoint.created - now > timedelta(seconds=CLOCK_SKEW_SECONDS)


def latest_possible(saved: Sequence[Checkpoint]) -> Iterable[datetime]:
    """Each checkpoint's time, raised where needed so that none is older than one saved earlier."""
    return accumulate((each.created for each in saved), max)
