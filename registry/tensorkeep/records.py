"""The plain values that calls return. Sizes are in bytes and times are in UTC."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

__all__ = [
    "Attachment",
    "Attempt",
    "Checkpoint",
    "CompactReport",
    "Damage",
    "Decision",
    "Diff",
    "Evaluation",
    "Event",
    "GcReport",
    "LoadReport",
    "ModelVersion",
    "Pass",
    "Plan",
    "Point",
    "RebuildReport",
    "RunInfo",
    "Status",
    "Summary",
    "SyncReport",
    "TensorChange",
    "TensorInfo",
    "TensorSummary",
    "Trashed",
    "Usage",
    "VerifyReport",
]

RunStatus = Literal["running", "finished", "failed", "lost"]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


@dataclass(frozen=True)
class Checkpoint:
    id: str
    project: str
    run: str
    step: int
    # Left out of comparisons, where a NaN would make a checkpoint differ from itself.
    metrics: dict[str, float] = field(compare=False)
    size: int
    """The bytes of its tensors, before deduplication and compaction."""
    created: datetime
    pinned: bool = False
    slimmed: bool = False
    trashed: bool = False
    ref: str = field(init=False)
    """The reference that names this checkpoint and no other."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.run}@id:{self.id}")

    def __str__(self) -> str:
        return f"{self.project}/{self.run}@{self.step}"


@dataclass(frozen=True)
class RunInfo:
    project: str
    name: str
    status: RunStatus
    created: datetime
    updated: datetime
    """When it last logged or saved."""
    config: dict[Any, Any] = field(hash=False, repr=False)
    last_step: int | None
    metrics: dict[str, float] = field(hash=False)
    """The value last logged for each metric."""
    lowest: dict[str, float] = field(hash=False, repr=False)
    highest: dict[str, float] = field(hash=False, repr=False)
    """The extremes of the finite values ever logged, abandoned points included."""
    checkpoints: int
    size: int
    mlflow_run_id: str | None
    signature: dict[str, Any] | None = field(hash=False, repr=False)
    """As `Signature.from_dict` takes it."""
    ref: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.name}")


@dataclass(frozen=True)
class Attempt:
    """One start or resumption of a run."""

    started: datetime
    config: dict[Any, Any]
    environment: dict[str, Any]
    restored_step: int | None


@dataclass(frozen=True)
class Attachment:
    id: str
    project: str
    run: str
    name: str
    step: int | None
    size: int
    created: datetime


class Point(NamedTuple):
    step: int
    value: float


@dataclass(frozen=True)
class Summary:
    """Statistics of the finite values. NaN and infinities are counted in `nonfinite`."""

    count: int
    mean: float
    std: float
    min: float
    max: float
    last: float
    nonfinite: int


class LoadReport(NamedTuple):
    missing: list[str]
    unexpected: list[str]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    """Its path in the state as saved, such as `model/module.fc.weight`."""
    normalized: str | None
    """The name it is served under, if it is one of the model's weights."""
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class TensorSummary:
    """The finite values of a tensor; `counts[i]` lie between `edges[i]` and `edges[i + 1]`."""

    nan: int
    infinite: int
    min: float
    max: float
    mean: float
    std: float
    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class TensorChange:
    name: str
    change: Literal["added", "removed", "reshaped", "changed", "same"]
    before: tuple[int, ...] | None
    after: tuple[int, ...] | None
    distance: float | None = None
    """The L2 norm of the difference."""
    relative: float | None = None
    """`distance` over the norm of the first tensor."""
    largest: float | None = None
    """The largest change of one element."""


@dataclass(frozen=True)
class Diff:
    a: Checkpoint
    b: Checkpoint
    tensors: list[TensorChange]
    config: dict[str, tuple[Any, Any]]
    """Dotted keys whose values differ, with None on the side that lacks the key."""


@dataclass(frozen=True)
class Decision:
    checkpoint: Checkpoint
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """Every checkpoint is in `kept` or in `removed`; those in `slimmed` are in `kept` too."""

    kept: list[Decision] = field(default_factory=list)
    removed: list[Decision] = field(default_factory=list)
    slimmed: list[Decision] = field(default_factory=list)
    bytes_freed: int = 0
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trashed:
    checkpoint: Checkpoint
    part: Literal["checkpoint", "optimizer"]
    removed: datetime
    expires: datetime
    reason: str


@dataclass(frozen=True)
class Event:
    """One line of the audit log."""

    time: datetime
    actor: str
    action: str
    target: str
    step: int | None
    checkpoint_id: str | None
    reason: str


@dataclass(frozen=True)
class Usage:
    """The space of a run, of a project (`run` is None) or of the registry (both are None)."""

    project: str | None
    run: str | None
    checkpoints: int
    logical: int
    """What one file per checkpoint would take."""
    stored: int
    """What the store holds for it, with each shared tensor counted once."""
    unique: int
    """The part of `stored` that nothing else needs."""
    trash: int
    """What only its trash still holds."""


@dataclass(frozen=True)
class GcReport:
    bytes_freed: int
    emptied: int
    """Checkpoints and slimmed parts that left the trash for good."""
    repacked: int
    dead_jobs: int
    unknown: list[str]
    """Files in the store that the catalog does not know. They are never deleted."""


@dataclass(frozen=True)
class CompactReport:
    tensors: int
    bytes_freed: int


@dataclass(frozen=True)
class Damage:
    checkpoint: Checkpoint
    tensors: list[str]
    """Empty if the manifest itself is damaged."""
    cause: str


@dataclass(frozen=True)
class VerifyReport:
    bytes_checked: int
    damaged: list[Damage]
    problems: list[str]
    """Damage outside any checkpoint's tensors, such as to a pack's index or attached samples."""
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", not self.damaged and not self.problems)


@dataclass(frozen=True)
class RebuildReport:
    runs: int
    checkpoints: int
    trashed: int
    problems: list[str]
    lost: list[str]
    """The kinds of facts that only the catalog held."""


@dataclass(frozen=True)
class SyncReport:
    sent: int
    left: int


@dataclass(frozen=True)
class ModelVersion:
    name: str
    version: int
    alias: str | None
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Evaluation:
    name: str
    status: Literal["running", "done", "failed"]
    time: datetime
    metrics: dict[str, float]
    details: dict[str, Any]
    error: str | None


@dataclass(frozen=True)
class Pass:
    """One round of scheduled maintenance."""

    started: datetime
    finished: datetime
    removed: int
    slimmed: int
    bytes_freed: int
    bytes_verified: int
    failures: list[str]


@dataclass(frozen=True)
class Status:
    retention_off: list[str]
    """The runs that are not pruned since a rebuild, until a policy is set for them."""
    last_pass: Pass | None
    mlflow_backlog: int
