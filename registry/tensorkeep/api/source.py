"""What a registry offers to readers and evaluation jobs, directly or through a server.

Arguments are plain values and references are text, so that each call can cross a network.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tensorkeep.records import (
    Attachment,
    Attempt,
    Checkpoint,
    Evaluation,
    Event,
    Plan,
    RunInfo,
    Status,
    Trashed,
    Usage,
)
from tensorkeep.refs import Target
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import Wanted

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series


class Source(Protocol):
    @property
    def local(self) -> bool:
        """Whether a read that has begun finishes even if its files are deleted."""

    def runs(self, target: Target | None) -> list[RunInfo]: ...

    def attempts(self, run: Target) -> list[Attempt]: ...

    def checkpoints(self, run: Target) -> list[Checkpoint]: ...

    def attachments(self, target: Target | None) -> list[Attachment]: ...

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series": ...

    def get(self, ref: str) -> Checkpoint: ...

    def evaluations(self, ref: str) -> list[Evaluation]: ...

    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        """The rules of the policies that bear on the target, by their own targets."""

    def explain(self, target: Target | None) -> Plan: ...

    def trash(self, target: Target | None) -> list[Trashed]: ...

    def audit(self, target: Target | None, limit: int) -> list[Event]: ...

    def usage(self) -> list[Usage]: ...

    def status(self) -> Status: ...

    def manifest(self, checkpoint: Checkpoint) -> Manifest: ...

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        """Fill in checked bytes of the checkpoint's blobs."""

    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        """Resolve and lease in one step. The caller makes up the id of each hold."""

    def renew(self, hold: str) -> bool:
        """Extend a lease, a watcher or a claim. False if it has lapsed and was dropped."""

    def release(self, hold: str) -> None: ...

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        """Add to the checkpoint's evaluation of that name; with `error`, as a failure."""

    def watch(self, hold: str, run: Target, name: str) -> None:
        """While the hold lasts, the run's checkpoints stay until they have that evaluation."""

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        """The oldest checkpoint that lacks that evaluation and has no live claim, now claimed.

        The flag says whether the run has ended and all of its checkpoints have the evaluation.
        """
