"""Logged points as they are stored: packed in chunks, within segments of a run."""

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

POINT = struct.Struct("<qdd")
"""Step, value and time."""
CHUNK_POINTS = 256

Place = tuple[str, int, int]
"""A chunk's metric, segment and number."""


class Chunk(NamedTuple):
    """Consecutive points of one metric, each packed as `POINT`. `number` counts from 0."""

    metric: str
    segment: int
    number: int
    points: bytes
    start: int = 0
    """If it is only a part: how many points of its chunk come before these."""

    @property
    def place(self) -> Place:
        return self[:3]

    @property
    def end(self) -> int:
        return self.start + len(self.points) // POINT.size


def extended(known: Mapping[Place, bytes], parts: Iterable[Chunk]) -> dict[Place, bytes]:
    """The whole points of the chunks that these parts lengthen."""
    grown: dict[Place, bytes] = {}
    for metric, segment, number, points, start in parts:
        place = metric, segment, number
        before = grown.get(place) or known.get(place, b"")
        # A request that timed out is sent again with more, and may itself arrive after that.
        if new := points[max(len(before) - start * POINT.size, 0) :]:
            grown[place] = before + new
    return grown


class Segment(NamedTuple):
    """A stretch of a run's logging. Each start of the run, and each `restore`, begins one.

    Attributes:
        restored_step: The step of the checkpoint that it continues from, if any.
        restored_from: When that checkpoint was saved, in seconds since the epoch.
        rewound_to: The step that it went back to, if it starts before an earlier segment's end.
    """

    id: int
    restored_step: int | None
    restored_from: float | None
    rewound_to: int | None
