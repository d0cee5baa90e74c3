"""Logged points as they are stored: packed in chunks, within segments of a run."""

import struct
from typing import NamedTuple

POINT = struct.Struct("<qdd")
"""Step, value and time."""


class Chunk(NamedTuple):
    """Consecutive points of one metric, each packed as `POINT`. `number` counts from 0."""

    metric: str
    segment: int
    number: int
    points: bytes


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
