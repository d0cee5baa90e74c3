"""What a copy has done so far, and what it has failed to do."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorkeep import errors
from tensorkeep.records import Checkpoint, CopyReport
from tensorkeep.refs import Target
from tensorkeep.tasks import Progress

log = logging.getLogger("tensorkeep")


@dataclass
class Tally:
    """Checkpoints and attachments are named by their ids."""

    progress: Progress | None = None
    arrived: Callable[[Checkpoint], None] | None = None
    runs: set[Target] = field(default_factory=set)
    copied: dict[str, Checkpoint] = field(default_factory=dict)
    attachments: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    points: int = 0
    moved: int = 0
    failures: dict[str, errors.TensorkeepError] = field(default_factory=dict)
    """By the id or the name of what failed."""
    warned: set[str] = field(default_factory=set)
    done: int = 0
    total: int = 0
    """Like `done`, in the bytes of checkpoints, whether or not the target has some already."""

    def advance(self, done: int = 0, total: int = 0) -> None:
        self.done, self.total = self.done + done, self.total + total
        if self.progress and self.total > 0:
            self.progress(self.done, max(self.total, self.done))

    def warn(self, warning: str) -> None:
        # The figures after a colon change from time to time; the warning is the same.
        if (gist := warning.partition(": ")[0]) not in self.warned:
            self.warned.add(gist)
            log.warning("%s", warning)

    def report(self) -> CopyReport:
        new = self.copied.keys() | self.attachments
        return CopyReport(
            runs=len(self.runs),
            checkpoints=list(self.copied.values()),
            attachments=len(self.attachments),
            points=self.points,
            bytes_moved=self.moved,
            present=len(self.present - new),
            removed=len(self.removed - new - self.present),
        )

    def raise_failures(self) -> None:
        """As one error, of the kind of the first."""
        if failures := list(self.failures.values()):
            kind = next(k for k in type(failures[0]).__mro__ if k.__module__ == errors.__name__)
            raise kind("\n".join(dict.fromkeys(map(str, failures)))) from failures[0]
