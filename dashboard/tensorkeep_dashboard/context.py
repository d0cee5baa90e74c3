"""What every view is given."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import tensorkeep as tk

_CHEAP_SECONDS = 0.1
_REUSE = 15


@dataclass
class Context:
    """One for the process, shared by all browsers."""

    registry: tk.Registry
    data: tuple[Path, ...]
    read_only: bool
    _runs: list[tk.RunInfo] = field(default_factory=list, init=False)
    _fresh_until: float = field(default=0, init=False)

    def runs(self) -> list[tk.RunInfo]:
        """Newest first. A registry that nothing has written to yet has none.

        Every view needs them, so a list that was costly to make is reused in proportion.
        """
        if time.monotonic() >= self._fresh_until:
            began = time.thread_time()
            try:
                self._runs = self.registry.runs()[::-1]
            except tk.NotFoundError:
                self._runs = []
            cost = time.thread_time() - began
            if cost > _CHEAP_SECONDS and self._runs:
                self._fresh_until = time.monotonic() + min(_REUSE * cost, 10)
        return self._runs
