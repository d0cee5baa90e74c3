"""What every view is given."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import tensorkeep as tk

_CHEAP_SECONDS = 0.1
_REUSE_FACTOR = 15
_MAX_REUSE_SECONDS = 10
_RECENT_SECONDS = 60


@dataclass
class Context:
    """The registry and the dashboard's settings. All browsers share one instance."""

    registry: tk.Registry
    data: tuple[Path, ...]
    read_only: bool
    _lists: dict[object, tuple[float, list[tk.RunInfo]]] = field(default_factory=dict, init=False)
    _standings: tuple[float | None, dict[str, dict[str, tk.Standing]]] = field(
        default=(None, {}), init=False
    )

    def runs(self) -> list[tk.RunInfo]:
        """The runs, newest first; none if the registry has not been created yet."""
        try:
            return self.runs_where(None, None)
        except tk.NotFoundError:
            return []

    def recent_runs(self, *wanted: str) -> list[tk.RunInfo]:
        """To draw at once, a slow list may be older, if it has the `wanted` runs and projects."""
        until, kept = self._lists.get((None, None), (0, []))
        known = {"", *(run.ref for run in kept), *(f"{run.project}/" for run in kept)}
        recent = time.monotonic() < until + _RECENT_SECONDS
        return kept if kept and recent and known.issuperset(wanted) else self.runs()

    def runs_where(self, project: str | None, where: str | None) -> list[tk.RunInfo]:
        """A list that was slow to make is reused for a while: the slower, the longer."""
        now, began = time.monotonic(), time.thread_time()
        recent = [pair for pair in [*self._lists.items()] if now < pair[1][0] + _RECENT_SECONDS]
        lists = self._lists = dict(recent)
        if (kept := lists.get((project, where))) and now < kept[0]:
            return kept[1]
        found = self.registry.runs(project, where=where)[::-1]
        if (cost := time.thread_time() - began) > _CHEAP_SECONDS and found:
            until = time.monotonic() + min(_REUSE_FACTOR * cost, _MAX_REUSE_SECONDS)
            lists[project, where] = until, found
        else:
            lists.pop((project, where), None)
        return found

    def standings(self, metric: str) -> dict[str, tk.Standing]:
        """They are reused for as long as the list of all runs is."""
        listed, _ = self._lists.get((None, None), (None, None))
        made_for, known = self._standings
        if listed is None or listed != made_for:
            _, known = self._standings = listed, {}
        if metric not in known:
            known[metric] = self.registry.standings(metric)
        return known[metric]

    def trashed_runs(self) -> list[tk.TrashedRun]:
        try:
            return self.registry.trashed_runs()
        except tk.NotFoundError:
            return []

    def forget_runs(self) -> None:
        """After a change, no list may be reused."""
        self._lists = {}
