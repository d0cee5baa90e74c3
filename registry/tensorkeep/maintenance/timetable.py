"""When the passes of scheduled maintenance are due."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from tensorkeep.errors import InvalidInputError
from tensorkeep.installed import needed_for
from tensorkeep.units import parse_duration

Timetable = Callable[[datetime | None, datetime], datetime]
"""Given when the last pass began, if any, and the time now, says when the next is due."""


def every(interval: str) -> Timetable:
    span = parse_duration(interval, "--every")
    return lambda last, now: max(last + span, now) if last else now


def by_cron(expression: str) -> Timetable:
    with needed_for("--cron"):
        from cronsim import CronSim, CronSimError

    def due(last: datetime | None, now: datetime) -> datetime:
        try:
            return next(CronSim(expression, now))
        except (CronSimError, StopIteration) as error:
            raise InvalidInputError(
                f"{expression!r} is not a cron schedule ({str(error) or 'it never comes due'}). "
                "Give five fields, such as '0 3 * * *' for 03:00 UTC each day."
            ) from None

    due(None, datetime.now(UTC))
    return due


def follow(due: Timetable, announce: Callable[[datetime], None]) -> Iterator[datetime]:
    """Sleep until each pass is due, for ever. `announce` hears of those that are not due yet."""
    when = None
    while True:
        when = due(when, datetime.now(UTC))
        if when > datetime.now(UTC):
            announce(when)
        while (left := (when - datetime.now(UTC)).total_seconds()) > 0:
            time.sleep(min(left, 60))
        yield when
