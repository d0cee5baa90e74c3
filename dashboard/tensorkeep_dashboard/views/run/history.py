"""What a run's charts are drawn from: its series, what resumes replaced, and where they began."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import NDArray

import tensorkeep as tk
from tensorkeep_dashboard.components import metrics
from tensorkeep_dashboard.components.charts import Marker


@dataclass(frozen=True)
class History:
    """A run as it was when the page began to be drawn. Its points are read when asked for."""

    registry: tk.Registry
    run: tk.RunInfo
    saved: Sequence[tk.Checkpoint]
    attempts: Sequence[tk.Attempt]

    @staticmethod
    def of(registry: tk.Registry, ref: str) -> "History":
        run = registry.run(ref)
        return History(registry, run, registry.checkpoints(run), registry.attempts(run))

    @cached_property
    def results(self) -> dict[str, tk.Series]:
        return metrics.results_of(self.registry, self.run, self.saved)

    def names(self) -> list[str]:
        """Logged metrics before results, and losses first among each."""
        names = sorted([*self.run.metrics, *self.results])
        return sorted(names, key=lambda name: (name in self.results, "loss" not in name))

    def series(self, name: str) -> tk.Series:
        return self.results[name] if name in self.results else self.registry.series(self.run, name)

    def abandoned(self, name: str, line: tk.Series) -> list[tuple[int, tk.Series]]:
        """The stretches that `line` replaced, oldest first, each with its attempt's number."""
        if name in self.results:
            return []
        old = self.registry.series(self.run, name, abandoned=True)
        if len(line):
            # A value that is both logged and saved replaces itself, which abandons nothing.
            twin = line[np.searchsorted(line.steps, old.steps).clip(max=len(line) - 1)]
            old = old[(twin.steps != old.steps) | (twin.values != old.values)]
        numbers = self._attempt_of(old)
        breaks = np.flatnonzero((np.diff(old.steps) < 0) | (np.diff(numbers) != 0)) + 1
        ends = pairwise([0, *breaks, len(old)])
        return [(int(numbers[start]), old[start:end]) for start, end in ends if start < end]

    def markers(self, name: str, line: tk.Series, *, time: bool) -> list[Marker]:
        """The checkpoints, and where each attempt but the first began."""
        found = [Marker(c.created.timestamp() * 1000 if time else c.step) for c in self.saved]
        later = list(enumerate(self.attempts, start=1))[1:]
        firsts: dict[int, int] = {}
        if not time and name not in self.results and any(a.restored_step is None for _, a in later):
            firsts = self._first_steps([line, self.registry.series(self.run, name, abandoned=True)])
        for number, attempt in later:
            restored = attempt.restored_step is not None
            step = attempt.restored_step if restored else firsts.get(number)
            x = attempt.started.timestamp() * 1000 if time else step
            if x is not None:
                found.append(Marker(x, "resumed" if restored else "restarted"))
        return found

    def csv(self, *, abandoned: bool = False) -> str:
        """Every point. With `abandoned`, those too, and a column that tells them apart."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["metric", "step", "value", "time", *(["abandoned"] if abandoned else [])])
        for metric in sorted(self.names()):
            line = self.series(metric)
            old = [part for _, part in self.abandoned(metric, line)] if abandoned else []
            # A spreadsheet would evaluate a name that starts like a formula.
            name = f"'{metric}" if metric.lstrip().startswith(("=", "+", "-", "@")) else metric
            for part in (line, *old):
                moments = (part.times * 1000).astype("datetime64[ms]")
                times = np.datetime_as_string(moments, timezone="UTC")
                flag = [repeat(int(part is not line))] if abandoned else []
                writer.writerows(
                    zip(repeat(name), part.steps.tolist(), part.values.tolist(), times, *flag)
                )
        return text.getvalue()

    def file_name(self) -> str:
        """The id tells apart runs whose names differ only in what a file's name cannot have."""
        name = re.sub(r"[^\w.=+-]+", "_", f"{self.run.project}-{self.run.name}")
        return f"{name.encode()[:200].decode(errors='ignore')}-{self.run.id[-6:]}.csv"

    def _attempt_of(self, series: tk.Series) -> NDArray[np.intp]:
        """The number, from 1, of the attempt that logged each point."""
        starts = [-math.inf, *(attempt.started.timestamp() for attempt in self.attempts[1:])]
        return np.searchsorted(starts, series.times, side="right")

    def _first_steps(self, parts: Sequence[tk.Series]) -> dict[int, int]:
        """The least step that each attempt logged, by its number."""
        numbers = np.concatenate([self._attempt_of(part) for part in parts])
        steps = np.concatenate([part.steps for part in parts])
        return {int(number): int(steps[numbers == number].min()) for number in np.unique(numbers)}
