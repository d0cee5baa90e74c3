"""One pass of scheduled maintenance."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime

from tensorkeep.catalog import holds, runs, schema
from tensorkeep.errors import ConflictError, TensorkeepError
from tensorkeep.maintenance.compact.bases import compact
from tensorkeep.maintenance.gc import gc
from tensorkeep.maintenance.protection import Ask
from tensorkeep.maintenance.prune.apply import prune
from tensorkeep.maintenance.verify import verify
from tensorkeep.records import Pass, Plan
from tensorkeep.refs import Target
from tensorkeep.repository.locks import locked
from tensorkeep.repository.repository import Repository

log = logging.getLogger("tensorkeep")

VERIFIED_FRACTION = 0.05
_SHARING_A_BASE = 4


def run_pass(repo: Repository, ask: Ask, sync: Callable[[], object]) -> Pass | None:
    """Sync, prune, collect, compact and verify. Returns None if another scheduler is at work.

    A step that fails is noted, and the rest go on.
    """
    started = datetime.now(UTC)
    failures: list[str] = []
    removed = slimmed = freed = verified = 0

    @contextmanager
    def step(name: object) -> Iterator[None]:
        if not repo.query(lambda tx: holds.exists(tx, lock or "")):
            raise ConflictError("This pass stalled and another scheduler took over, so it stopped.")
        try:
            yield
        except TensorkeepError as error:
            failures.append(f"{name}: {error}")
        except Exception as error:
            log.exception("The step %s failed unexpectedly.", name)
            failures.append(f"{name}: {error!r}")

    with locked(repo, "schedule") as lock:
        if lock is None:
            return None
        with step("sync"):
            sync()
        for project in repo.query(runs.projects):
            for plan in _prune_project(repo, Target(project), ask, step):
                removed, slimmed = removed + len(plan.removed), slimmed + len(plan.slimmed)
                for warning in plan.warnings:
                    log.warning("%s", warning)
        with step("gc"):
            freed += gc(repo, ask).bytes_freed
        with step("compact"):
            freed += compact(repo, ask, at_least=_SHARING_A_BASE).bytes_freed
        with step("verify"):
            report = verify(repo, fraction=VERIFIED_FRACTION)
            verified = report.bytes_checked
            failures += [f"{each.checkpoint} is damaged: {each.cause}" for each in report.damaged]
            failures += report.problems
        done = Pass(started, datetime.now(UTC), removed, slimmed, freed, verified, failures)
        with repo.database.gate() as tx:
            schema.update(tx, last_pass=asdict(done))
        return done


def _prune_project(
    repo: Repository,
    project: Target,
    ask: Ask,
    step: Callable[[object], AbstractContextManager[None]],
) -> list[Plan]:
    """Prune all runs at once. If that fails, go run by run, to leave out only the one at fault."""
    with step(project), suppress(Exception):
        return [prune(repo, project, None, ask)]
    plans = []
    for run in repo.query(lambda tx: runs.find(tx, project)):
        with step(run.target):
            plans.append(prune(repo, run.target, None, ask))
    return plans
