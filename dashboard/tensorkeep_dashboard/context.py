"""What every view is given."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import tensorkeep as tk

_CHEAP_SECONDS = 0.1
_REUSE_FACTOR = 15
_MAX_REUSE_SECONDS = 10


@dataclass
class Context:
    """The registry and the dashboard's settings. All browsers share one instance."""

    registry: tk.Registry
    data: tuple[Path, ...]
    read_only: bool
    _lists: dict[object, tuple[float, list[tk.RunInfo]]] = field(default_factory=dict, init=False)

    def runs(self) -> list[tk.RunInfo]:
        """The runs, newest first; none if the registry has not been created yet."""
        try:
            return self.runs_where(None, None)
        except tk.NotFoundError:
            return []

    def runs_where(self, project: str | None, where: str | None) -> list[tk.RunInfo]:
        """A list that was slow to make is reused for a while: the slower, the longer."""
        now, began = time.monotonic(), time.thread_time()
        lists = self._lists = {key: kept for key, kept in [*self._lists.items()] if kept[0] > now}
        if kept := lists.get((project, where)):
            return kept[1]
        found = self.registry.runs(project, where=where)[::-1]
        if (cost := time.thread_time() - began) > _CHEAP_SECONDS and found:
            until = time.monotonic() + min(_REUSE_FACTOR * cost, _MAX_REUSE_SECONDS)
            lists[project, where] = until, found
        return found

    def trashed_runs(self) -> list[tk.TrashedRun]:
        try:
            return self.registry.trashed_runs()
        except tk.NotFoundError:
            return []

    def forget_runs(self) -> None:
        """After a change, no list may be reused."""
        self._lists = {}
