"""Copying runs from one registry to another: once, or for as long as they train."""

import logging
import time
from contextlib import suppress
from typing import Any

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.names import Followed
from tensorkeep.errors import InvalidInputError, NotFoundError, TensorkeepError, UnavailableError
from tensorkeep.periodic import PeriodicTask
from tensorkeep.portable import Terms
from tensorkeep.records import RunInfo
from tensorkeep.refs import Target, is_model_uri, parse_target
from tensorkeep.settings import lifetime
from tensorkeep.tasks import check_abandoned
from tensorkeep.training.open_runs import await_saves, await_saves_for, flush_metrics
from tensorkeep.transfer.run_copy import Route, RunCopy, by_name
from tensorkeep.transfer.tally import Tally

log = logging.getLogger("tensorkeep")

_PATIENCE = 10
"""In lifetimes: how long a watch waits for a first run, and for a registry after the last one."""


def copy(source: Backend, what: str | None, to: Backend, tally: Tally, *, watch: bool) -> None:
    """`what` is a run, `project/`, a reference, or None for all.

    A run or a checkpoint that cannot be copied is noted in the tally, and the others go on.
    """
    target, only = None, None
    if isinstance(what, str) and ("@" in what or is_model_uri(what)):
        if watch:
            raise InvalidInputError(f"{what} is one checkpoint. Only a run or more can be watched.")
        await_saves_for(what)
        if (checkpoint := source.checkpoints.get(what)).trashed:
            raise NotFoundError(f"{checkpoint} is in the trash. Undelete it first.")
        target, only = Target(checkpoint.project, checkpoint.run), checkpoint.id
    elif what is not None:
        target = parse_target(what)
    await_saves(target)
    whole = _Copy(Route(source, to, tally, only, watch, _may_pin(source, to)), target)
    with PeriodicTask(whole.heartbeat, lifetime() / 4):
        whole.follow() if watch else whole.update(whole.find())
    whole.send_policies()


def _may_pin(source: Backend, to: Backend) -> bool:
    """Raises if nothing can be copied between the two. Either may be yet to be created."""
    ours, theirs = Terms(source.label), Terms(to.label)
    with suppress(NotFoundError):
        ours = source.copies.terms()
    if ours.hides_secrets:
        raise InvalidInputError(
            f"The token for {source.label} hides the secrets in configs, so a copy would differ "
            "from the original. Use one made without --hide-secrets, or export the checkpoints."
        )
    with suppress(NotFoundError):
        theirs = to.copies.terms()
    if ours.place == theirs.place:
        raise InvalidInputError(
            f"{to.label} is the registry that the copy would come from. Name another one."
        )
    return theirs.may_pin


class _Copy:
    def __init__(self, route: Route, target: Target | None) -> None:
        self._route, self._target, self._tally = route, target, route.tally
        self._runs: dict[str, RunCopy] = {}
        self._followed: Followed | None = None

    def heartbeat(self) -> None:
        for run in list(self._runs.values()):
            run.heartbeat()

    def find(self) -> list[RunInfo]:
        runs, target = self._route.source.runs, self._target
        found = by_name(self._followed, runs.find) if self._followed else runs.find(target)
        if target and not found:
            runs.check_project(target.project)
        if target and target.run and not self._followed:
            self._followed = Followed(runs, target, found[0].id)
        return found

    def update(self, runs: list[RunInfo]) -> None:
        tally = self._tally
        runs = [run for run in runs if run.ref not in tally.failures]
        sizes = [0 if self._route.watch else run.size for run in runs]
        tally.done, tally.total = 0, sum(sizes)
        for run, size in zip(runs, sizes, strict=True):
            check_abandoned()
            flush_metrics(name := Target(run.project, run.name))
            try:
                self._runs.setdefault(run.id, RunCopy(self._route, name, run.id)).update(size)
            except UnavailableError:
                raise
            except TensorkeepError as error:
                del self._runs[run.id]
                self._route.fail(run.ref, error)

    def follow(self) -> None:
        """Update until a whole round has begun after the last run ended."""
        self._await_start()
        seen: set[object] = set()
        deadline, failing = time.monotonic() + _PATIENCE * lifetime(), False
        while True:
            try:
                runs = [run for run in self.find() if run.ref not in self._tally.failures]
                if not (live := {run.ref for run in runs if run.status == "running"}):
                    return self.update(runs)
                deadline = time.monotonic() + _PATIENCE * lifetime()
                self.update([r for r in runs if r.ref in live or _state(r) not in seen])
                if not seen:
                    self.send_policies()
                seen, failing = set(map(_state, runs)), False
                deadline = time.monotonic() + _PATIENCE * lifetime()
            except UnavailableError as error:
                if time.monotonic() > deadline:
                    raise
                if not failing:
                    log.warning("%s The copy goes on trying.", error)
                failing = True
            _pause(lifetime() / (12 if failing else 60))

    def _await_start(self) -> None:
        """A watch is often started with a job, which has yet to start or resume its run."""
        started = time.monotonic()
        while True:
            statuses, waited = set(), time.monotonic() - started
            try:
                statuses = {run.status for run in self.find()}
            except NotFoundError:
                if waited > _PATIENCE * lifetime():
                    raise
            patience = lifetime() * (1 if statuses else _PATIENCE)
            resumable = not statuses or statuses & {"interrupted", "lost"}
            if "running" in statuses or not resumable or waited > patience:
                return
            self._tally.warn(
                f"Nothing trains {f'as {self._target} ' if self._target else ''}in "
                f"{self._route.source.label} yet: waiting up to {patience:.0f} s for a start."
            )
            _pause(lifetime() / 240)

    def send_policies(self) -> None:
        if self._target and self._target.run:
            return
        for name, rules in self._route.source.retention.policies(self._target).items():
            if (project := parse_target(name)).run is None:
                try:
                    self._send_policy(project, rules)
                except InvalidInputError as error:
                    self._tally.warn(f"The policy of {project} was not copied. {error}")

    def _send_policy(self, project: Target, rules: dict[str, Any]) -> None:
        """A project's policy goes along only if it would govern no run that the source lacks."""
        to, own, runs = self._route.to, None, set()
        with suppress(NotFoundError):  # The target is yet to be created.
            own = to.retention.policies(project).get(str(project))
            runs = {Target(run.project, run.name) for run in to.runs.find(project)}
        if own != rules and runs <= self._tally.runs:
            to.copies.receive_policy(project.project, rules)
        elif own is None:
            self._tally.warn(
                f"The policy of {project} was not copied, since it would also prune the other runs "
                f"that the project has in {to.label}. `tensorkeep policy set` there sets it."
            )


def _state(run: RunInfo) -> object:
    return run.ref, run.status, run.updated, run.checkpoints


def _pause(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        check_abandoned()
