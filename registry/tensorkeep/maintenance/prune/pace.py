"""How often a run's saves are followed by a plan, whose cost grows with its checkpoints."""

from dataclasses import dataclass

CHECKPOINTS_PER_SAVE = 200
"""On average, the planning after one save looks at fewer than twice as many."""


@dataclass
class Pace:
    """One run's. A policy is applied late by at most one save for each 200 checkpoints."""

    version: str | None = None
    """That of the policy which was last applied."""
    planned: int = 0
    """How many checkpoints that plan kept."""
    saves: int = 0
    """Since then."""

    def is_due(self, version: str) -> bool:
        return version != self.version or not self.is_slow or self.saves >= self._interval

    @property
    def is_slow(self) -> bool:
        return self._interval > 1

    @property
    def _interval(self) -> int:
        return self.planned // CHECKPOINTS_PER_SAVE
