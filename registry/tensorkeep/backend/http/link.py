"""Whether deltas pay on the link to a server, found by timing the bytes that cross it anyway.

Raw blocks show whether the link is slow. While deltas are sent the processors set the pace, so the
link is timed again every so often. The cache keeps the findings for the next process. Threads share
all this without a lock: a lost update only blurs a measure, and either choice gives the same bytes.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property

from tensorkeep.errors import InvalidInputError
from tensorkeep.store.cache import Cache

_SLOW = 200e6
"""Bytes a second. A core codes about twice as many, so below this deltas are worth a try."""
_PROBE, _PROBE_SECONDS = 2 << 20, 0.05
"""A measure of the link counts once it has either that many bytes or this long."""
_TRUST = 128
"""A measure holds for this many times its bytes, so that measuring again costs under 1%."""
_TRIAL, _PAUSE = 32 << 20, 1 << 30
"""Deltas are judged after this many bytes. If slower, they are given up for at least that many."""


def _setting() -> str:
    value = os.environ.get("TENSORKEEP_DELTAS") or "auto"
    if value not in ("auto", "on", "off"):
        raise InvalidInputError(f"$TENSORKEEP_DELTAS is {value!r}; set auto, on or off.")
    return value


class Meter:
    """Counts the time during which any thread is inside it. Those threads add to `size`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.size, self._seconds, self._inside, self._last = 0, 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._tick(1)

    def __exit__(self, *_: object) -> None:
        self._tick(-1)

    def _tick(self, entering: int) -> None:
        now = self._clock()
        self._seconds += now - self._last if self._inside else 0
        self._last, self._inside = now, self._inside + entering

    def take(self, size: int, seconds: float = math.inf) -> tuple[int, float] | None:
        """The bytes and their speed, once there are so many or they took so long. Starts anew."""
        self._tick(0)
        counted, spent = self.size, self._seconds
        # Bytes that are still on their way have taken time, which only a long measure can bear.
        if not spent or (counted < size and spent < seconds) or (self._inside and spent < 0.25):
            return None
        self.size, self._seconds = 0, 0.0
        return counted, counted / spent


@dataclass
class _Findings:
    credit: int = 0
    """The bytes that may still go as deltas."""
    pause: int = 0
    """The bytes that must still go raw, because deltas turned out slower."""
    speed: float = 0
    """The bytes a second of raw blocks, or 0 if none were timed yet."""


class Link:
    """One direction of a link. Ask for a `plan`, move the bytes inside a meter, and `settle`."""

    def __init__(
        self, cache: Cache, *, upward: bool = False, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """A download can time the link with a few blocks, but an upload only with a checkpoint.

        So an upload trusts a long measure for longer, and takes an unknown link to be slow.
        """
        self.raw, self.coded = Meter(clock), Meter(clock)
        self._cache, self._upward = cache, upward
        self._topic = "uplink" if upward else "downlink"

    @cached_property
    def _found(self) -> _Findings:
        with suppress(TypeError, ValueError):
            return _Findings(*json.loads(self._cache.note(self._topic)))
        return _Findings(credit=_PAUSE if self._upward else 0)

    def plan(self) -> tuple[int, bool]:
        """How many bytes to move before asking again, and whether as deltas."""
        found = self._found
        if _setting() != "auto":
            return sys.maxsize, _setting() == "on"
        if (pause := found.pause) > 0:
            return pause, False
        if (credit := found.credit) > 0:
            return credit, True
        return _PROBE if found.speed < _SLOW else _PROBE * _TRUST, False

    def settle(self, size: int) -> None:
        """Learn from the meters, now that `size` more bytes have been moved in either way."""
        found = self._found
        found.credit, found.pause = max(found.credit - size, 0), max(found.pause - size, 0)
        # A small upload takes as long as the server's fsync, which says nothing of the link.
        if measure := self.raw.take(_PROBE, math.inf if self._upward else _PROBE_SECONDS):
            timed, found.speed = measure
            earned = _TRUST * (timed if self._upward else min(timed, _PROBE))
            found.credit = max(found.credit, earned) if found.speed < _SLOW else 0
        if (trial := self.coded.take(_TRIAL)) and trial[1] < 0.8 * found.speed:
            found.credit, found.pause = 0, max(_PAUSE, 4 * trial[0])
        self._cache.keep_note(self._topic, json.dumps(astuple(found)).encode())
