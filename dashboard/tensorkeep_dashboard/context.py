"""What every view is given."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import tensorkeep as tk

_CHEAP_SECONDS = 0.1
_REUSE_FACTOR = 15


@dataclass
class Context:
    """The registry and the dashboard's settings. All browsers share one instance."""

    registry: tk.Registry
    data: tuple[Path, ...]
    read_only: bool
    _runs: list[tk.RunInfo] = field(default_factory=list, init=False)
    _fresh_until: float = field(default=0, init=False)

    def runs(self) -> list[tk.RunInfo]:
        """The runs, newest first; none if the registry has not been created yet.

        Every view needs this list, so one that was slow to make is reused for a while: the
        slower, the longer.
        """
        if time.monotonic() >= self._fresh_until:
            began = time.thread_time()
            try:
                self._runs = self.registry.runs()[::-1]
            except tk.NotFoundError:
                self._runs = []
            cost = time.thread_time() - began
            if cost > _CHEAP_SECONDS and self._runs:
                self._fresh_until = time.monotonic() + min(_REUSE_FACTOR * cost, 10)
        return self._runs
