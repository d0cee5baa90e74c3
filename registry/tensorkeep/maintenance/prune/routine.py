"""Routine pruning, which follows each save and each result of a watcher."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import partial

from tensorkeep.catalog import runs
from tensorkeep.errors import TensorkeepError
from tensorkeep.maintenance.protection import Ask
from tensorkeep.maintenance.prune import apply
from tensorkeep.maintenance.prune.pace import Pace
from tensorkeep.periodic import warning_on_failure
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.tasks import Task

log = logging.getLogger("tensorkeep")


class _Background:
    """One attempt's prunings, one at a time. Saves that come during one share the next."""

    def __init__(self, prune: Callable[[list[str]], None], pace: Pace) -> None:
        self.last: Task[None] | None = None
        self._pace, self._saves = pace, 0
        self.warnings: list[str] = []
        self._prune = warning_on_failure("pruning", partial(prune, self.warnings))
        self._turn, self._waiting = threading.Lock(), False

    def note_saves(self, count: int) -> None:
        self._saves += count
        self._pace.saves += count
        self._wake()

    def finish(self) -> None:
        """Wait, and catch up. Not after a single save, or such jobs would each pay for a plan."""
        if self.last:
            self.last.wait()
        if self._saves > 1 and self._pace.saves and self._pace.is_slow:
            self._pace.version = None
            self._run()

    def _wake(self) -> None:
        if not self._waiting:
            self._waiting = True
            self.last = Task(self._run)

    def _run(self) -> None:
        with self._turn:
            self._waiting = False
            self._prune()


class RoutinePruning:
    """Prunes runs after their saves, in the background, and after their evaluations."""

    def __init__(self, repo: Repository, ask: Ask) -> None:
        self._repo, self._ask = repo, ask
        self._attempts: dict[str, _Background] = {}
        self._paces: defaultdict[int, Pace] = defaultdict(Pace)

    def through(self, repo: Repository) -> "RoutinePruning":
        """The same prunings. Those that it begins are done in the name of that view's actor."""
        view = copy(self)
        view._repo = repo  # noqa: SLF001
        return view

    def after_save(self, run_id: int, attempt: str, *, new: bool = True) -> None:
        """Returns at once; `finish` waits for the pruning. A save that is not `new` was counted."""
        if attempt not in self._attempts:
            prune = partial(self._prune_and_warn, run_id)
            self._attempts[attempt] = _Background(prune, self._paces[run_id])
        self._attempts[attempt].note_saves(int(new))

    def _prune_and_warn(self, run_id: int, warned: list[str]) -> None:
        for warning in apply.routine(self._repo, run_id, self._ask, (), self._paces[run_id]):
            # The figures after the colon change from save to save; the warning is the same.
            if all(each.partition(":")[0] != warning.partition(":")[0] for each in warned):
                warned.append(warning)
                log.warning("%s", warning)

    def warnings(self, attempt: str) -> list[str]:
        """For a server to pass on. The list grows until `finish` has returned."""
        return background.warnings if (background := self._attempts.get(attempt)) else []

    def finish(self, attempt: str) -> None:
        if background := self._attempts.pop(attempt, None):
            background.finish()

    def after_result(self, run: Target) -> None:
        """Prune what was kept until it had a score, since there may be no later save to do it."""
        try:
            apply.routine(self._repo, self._repo.query(lambda tx: runs.get(tx, run)).id, self._ask)
        except TensorkeepError as error:
            log.warning("%s was not pruned: %s", run, error)

    def after_finish(self, run_id: int) -> None:
        try:
            apply.after_finish(self._repo, run_id, self._ask)
        except TensorkeepError as error:
            log.warning("The project's best_runs was not applied: %s", error)
