"""Scheduled maintenance: one pass, and when the next is due."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from tensorkeep.catalog import holds, runs, schema
from tensorkeep.errors import ConflictError, InvalidInputError, TensorkeepError
from tensorkeep.maintenance import collect, prune
from tensorkeep.maintenance.compact import compact
from tensorkeep.maintenance.protection import Ask
from tensorkeep.maintenance.verify import verify
from tensorkeep.records import Pass, Plan
from tensorkeep.refs import Target
from tensorkeep.retention.policy import parse_duration
from tensorkeep.vault.holding import locked
from tensorkeep.vault.vault import Vault

log = logging.getLogger("tensorkeep")

VERIFIED_FRACTION = 0.05
_SHARING_A_BASE = 4

Timetable = Callable[[datetime | None, datetime], datetime]
"""From the start of the last pass, if any, and the time, to the start of the next."""


def every(interval: str) -> Timetable:
    span = parse_duration(interval, "--every")
    return lambda last, now: max(last + span, now) if last else now


def by_cron(expression: str) -> Timetable:
    def due(last: datetime | None, now: datetime) -> datetime:
        try:
            return next(CronSim(expression, now))
        except (CronSimError, StopIteration) as error:
            raise InvalidInputError(
                f"{expression!r} is not a cron schedule ({str(error) or 'it never comes due'}). "
                "Give five fields, such as '0 3 * * *' for 03:00 UTC each day."
            ) from None

    due(None, datetime.now(UTC))
    return due


def run_pass(vault: Vault, ask: Ask, sync: Callable[[], object]) -> Pass | None:
    """None if another scheduler is at work. A step that fails is noted, and the rest go on."""
    started = datetime.now(UTC)
    failures: list[str] = []
    removed = slimmed = freed = verified = 0

    @contextmanager
    def step(name: object) -> Iterator[None]:
        if not vault.query(lambda tx: holds.exists(tx, lock or "")):
            raise ConflictError("This pass stalled and another scheduler took over, so it stopped.")
        try:
            yield
        except TensorkeepError as error:
            failures.append(f"{name}: {error}")
        except Exception as error:
            log.exception("The step %s failed unexpectedly.", name)
            failures.append(f"{name}: {error!r}")

    with locked(vault, "schedule") as lock:
        if lock is None:
            return None
        with step("sync"):
            sync()
        for project in vault.query(runs.projects):
            for plan in _prune_project(vault, Target(project), ask, step):
                removed, slimmed = removed + len(plan.removed), slimmed + len(plan.slimmed)
                for warning in plan.warnings:
                    log.warning("%s", warning)
        with step("gc"):
            freed += collect.gc(vault, ask).bytes_freed
        with step("compact"):
            freed += compact(vault, ask, at_least=_SHARING_A_BASE).bytes_freed
        with step("verify"):
            report = verify(vault, fraction=VERIFIED_FRACTION)
            verified = report.bytes_checked
            failures += [f"{each.checkpoint} is damaged: {each.cause}" for each in report.damaged]
            failures += report.problems
        done = Pass(started, datetime.now(UTC), removed, slimmed, freed, verified, failures)
        with vault.database.gate() as tx:
            schema.update(tx, last_pass=asdict(done))
        return done


def _prune_project(
    vault: Vault, project: Target, ask: Ask, step: Callable[[object], AbstractContextManager[None]]
) -> list[Plan]:
    """All at once; or, if that fails, run by run, so that only the run at fault is left out."""
    with step(project), suppress(Exception):
        return [prune.prune(vault, project, None, ask)]
    plans = []
    for run in vault.query(lambda tx: runs.find(tx, project)):
        with step(run.target):
            plans.append(prune.prune(vault, run.target, None, ask))
    return plans
