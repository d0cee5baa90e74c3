"""The calls of `Registry` that find runs, read their metrics, and tag and rename them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensorkeep import records
from tensorkeep.annotations import changes
from tensorkeep.api.base import Calls, project_of
from tensorkeep.installed import needed_for
from tensorkeep.records import RunInfo
from tensorkeep.refs import (
    Target,
    check_metric_name,
    nearest,
    parse_ranking,
    parse_run,
    parse_target,
)
from tensorkeep.search.conditions import parse
from tensorkeep.search.table import rows
from tensorkeep.tasks import detached
from tensorkeep.training.open_runs import flush_metrics, follow

if TYPE_CHECKING:
    import pandas

    from tensorkeep.api.run import Run
    from tensorkeep.metrics.series import Series

log = logging.getLogger("tensorkeep")


class RunCalls(Calls):
    @detached
    def runs(
        self, project: str | None = None, *, where: str | None = None, sort: str | None = None
    ) -> list[RunInfo]:
        """List, filter and rank runs.

        Args:
            project: Only this project's. By default all.
            where: Conditions that must all hold, on the config, `status`, tags and metrics. A
                metric stands for its last value, and `val_loss:min` for its best.
            sort: `"metric:min"` or `"metric:max"` ranks by each run's best value, logged or
                recorded, which becomes its `score`. Runs without one come last.

        Returns:
            The runs, by default oldest first, with the secrets in their configs hidden.

        Raises:
            NotFoundError: With `where` or `sort`, no run has the project, a key or the metric. The
                message suggests the nearest names.

        Example:
            registry.runs("sweep", where="lr<0.01 tags.stage=candidate", sort="val_loss:min")
        """
        if where is None and sort is None:
            return self._listed(project_of(project), self._backend.runs.find)
        return self._search(project, where, sort)

    def _search(self, project: str | None, where: str | None, sort: str | None) -> list[RunInfo]:
        # Checked here too, since a server would be sent anything as text.
        parse(where if where is not None else "")
        ranking = None if sort is None else str(parse_ranking(sort))
        flush_metrics(scope := self._target(project_of(project)))
        return self._backend.runs.search(scope, where, ranking)

    @detached
    def table(
        self, project: str | None = None, *, where: str | None = None, sort: str | None = None
    ) -> pandas.DataFrame:
        """Give runs as a flat table.

        Args:
            project: Only this project's. By default all.
            where: Conditions, as for `runs`.
            sort: A ranking, as for `runs`. Each run's best value gets a column of this name.

        Returns:
            A row for each run. After its name, status and the like come `tags.NAME`, `config.KEY`,
            and `metrics.NAME` with the value last logged or recorded.

        Raises:
            NotFoundError: No run has the project, a key or the metric.

        Example:
            registry.table("sweep", sort="val_loss:min").plot.scatter("config.lr", "val_loss:min")
        """
        with needed_for("`table`"):
            import pandas

        columns, found = rows(self._search(project, where, sort), sort)
        return pandas.DataFrame(found, columns=columns)

    @detached
    def standings(self, metric: str, project: str | None = None) -> dict[str, records.Standing]:
        """Give each run's last, least and greatest value of a metric, as `where` and `sort` do.

        Args:
            metric: One that is logged, or a result.
            project: Only this project's runs. By default all.

        Returns:
            A `Standing` for each run that has the metric, by the run's `id`.
        """
        flush_metrics(scope := self._target(project_of(project)))
        return self._backend.runs.standings(scope, check_metric_name(metric))

    def run(self, run: str | RunInfo | Run) -> RunInfo:
        """Look up one run.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            The run as it stands now, with the secrets in its config hidden.

        Raises:
            NotFoundError: There is no such run. The message suggests the nearest name.
        """
        return self._backend.runs.find(self._run(run))[0]

    def attempts(self, run: str | RunInfo | Run) -> list[records.Attempt]:
        """List each start and resumption of a run.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            The attempts, oldest first, each with its config and environment.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.runs.attempts(parse_run(self._name(run)))

    def history(
        self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False
    ) -> list[records.Point]:
        """Read what a run logged for one metric.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            metric: The name that it was logged under.
            abandoned: Return instead the points that later logging replaced, as after a resume
                from an earlier step.

        Returns:
            One `(step, value)` for each step; none if the metric was never logged.

        Raises:
            NotFoundError: There is no such run.
        """
        series = self.series(run, metric, abandoned=abandoned)
        return list(map(records.Point, series.steps.tolist(), series.values.tolist()))

    @detached
    def series(self, run: str | RunInfo | Run, metric: str, *, abandoned: bool = False) -> Series:
        """Read one metric as NumPy arrays, which suits long runs better than `history`.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            metric: The name that it was logged under.
            abandoned: Return instead the points that later logging replaced.

        Returns:
            The steps, values and times; empty if the metric was never logged.

        Raises:
            NotFoundError: There is no such run.
        """
        target = parse_run(self._name(run))
        flush_metrics(target)
        found = self._backend.runs.series(target, metric, abandoned)
        if not len(found):
            self._warn_of_metric(target, metric)
        return found

    def results(self, run: str | RunInfo | Run) -> dict[str, Series]:
        """Read what was recorded on a run's checkpoints, or imported with them.

        Args:
            run: Its name, or a `RunInfo` or `Run`.

        Returns:
            Each metric's values in the order of their steps, also of checkpoints that have gone.
            A NaN counts as no result.

        Raises:
            NotFoundError: There is no such run.
        """
        import numpy as np

        from tensorkeep.metrics.series import Series

        found = self._backend.runs.results(self._run(run)).items()
        return {name: Series(*map(np.array, zip(*points, strict=True))) for name, points in found}

    def _warn_of_metric(self, run: Target, metric: str) -> None:
        known = self._backend.runs.find(run)[0]
        if metric in known.results.keys() - known.metrics.keys():
            log.warning("%s has not logged %r. It is a result, which `results` gives.", run, metric)
        elif known.metrics and metric not in known.metrics:
            hint = nearest(str(metric), known.metrics, "metrics")
            log.warning("%s has not logged %r. %s", run, metric, hint)

    def annotate(
        self,
        run: str | RunInfo | Run,
        *,
        tags: Mapping[str, str | float | None] | None = None,
        note: str | None = None,
    ) -> RunInfo:
        """Tag a run, or write a note on it. It may be training.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            tags: Text by name. None removes a tag, and those that are not named stay.
            note: Text that replaces its note. An empty one removes it.

        Returns:
            The run as it is now.

        Raises:
            NotFoundError: There is no such run.

        Example:
            registry.annotate("detector", tags={"stage": "candidate"}, note="Best on night scenes.")
        """
        return self._backend.runs.annotate(parse_run(self._name(run)), changes(tags, note))

    @detached
    def rename(self, run: str | RunInfo | Run, new: str) -> RunInfo:
        """Give a run another name, or move it to another project.

        Its own policy goes with it. References by id and versions in MLflow keep working, and so do
        a training, a watcher or a copy that is under way. The old name is free at once.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            new: `"name"` within its project, `"project/name"`, or `"project/"` to keep its name.

        Returns:
            The run under its new name.

        Raises:
            NotFoundError: There is no such run.
            ConflictError: The name is taken, or a run that is training would change its project.
        """
        old = parse_run(self._name(run))
        wanted = parse_target(new, old.project)
        renamed = self._backend.runs.rename(old, Target(wanted.project, wanted.run or old.run))
        follow(old)
        return renamed
