"""A run as plain values that mean the same in any registry: what `copy` compares and moves.

Attempts and segments are named by keys, which a copy keeps. Two runs are the same run, whatever
their names, if they share the key of an attempt. Times are seconds since the epoch.
"""

from dataclasses import dataclass, field
from typing import Any

from tensorkeep.annotations import Annotations
from tensorkeep.records import RunStatus

MAX_CHUNKS = 1000
"""The most that one call moves."""


@dataclass(frozen=True)
class Terms:
    """What a copy must know of a registry before it begins."""

    place: str
    """The same under each URL of one registry, and another for a duplicate of its folder."""
    hides_secrets: bool = False
    may_pin: bool = True


@dataclass(frozen=True)
class PortableAttempt:
    key: str
    started: float
    config: dict[Any, Any]
    environment: dict[str, Any]
    restored_step: int | None

    @property
    def is_placeholder(self) -> bool:
        """Whether no training made it. `rebuild` puts one in place of the attempts that it lost."""
        return not self.environment


@dataclass(frozen=True)
class PortableSegment:
    key: str
    restored_step: int | None
    restored_from: float | None
    rewound_to: int | None


@dataclass(frozen=True)
class PortableRun:
    """A run without its checkpoints and points. Its attempts and segments are in order."""

    status: RunStatus
    created: float
    updated: float
    config: dict[Any, Any]
    signature: dict[str, Any] | None
    attempts: list[PortableAttempt]
    segments: list[PortableSegment]
    policy: dict[str, Any] | None
    """The rules of its own policy."""
    policy_set: float | None
    """When someone last set or cleared that policy in this registry. A copy does not count."""
    retention: bool
    """False since a rebuild, when `policy` may be out of date."""
    annotations: Annotations = field(default_factory=dict)


@dataclass(frozen=True)
class Whereabouts:
    """What has become of another registry's run in this one."""

    name: str | None = None
    """As `project/name`, if it is here. Either side may have renamed it."""
    removed: bool = False
    """With a `name`, whether it is in the trash. Without, whether it is gone for good."""


@dataclass(frozen=True)
class PortableResult:
    """An evaluation that has ended."""

    name: str
    time: float
    metrics: dict[str, float]
    details: dict[str, Any]
    error: str | None


@dataclass(frozen=True)
class PortableCheckpoint:
    """What the catalog adds to the manifest of a checkpoint or an attachment."""

    id: str
    rank: int
    size: int
    is_attachment: bool
    metrics: dict[str, float]
    results: list[PortableResult]
    pinned: bool
    slimmed: bool
    trashed: bool
    registered: bool
    """Whether it is a model version in MLflow, which no copy keeps."""
    attempt: str | None = None
    """The key of an attempt of the run that it is for. Another run may take that one's name."""


@dataclass(frozen=True)
class Extent:
    """How many points a segment has of one metric, and the number of their last chunk."""

    metric: str
    segment: str
    points: int
    last_chunk: int


@dataclass(frozen=True)
class ChunkName:
    metric: str
    segment: str
    number: int


@dataclass(frozen=True)
class PortableChunk:
    name: ChunkName
    points: bytes


@dataclass(frozen=True)
class Inventory:
    """All that a registry has of a run at one moment, in the order of saving and logging."""

    run: PortableRun
    checkpoints: list[PortableCheckpoint]
    extents: list[Extent]
