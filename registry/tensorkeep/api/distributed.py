"""One run for all the ranks of a process group. Rank 0 owns it; each rank writes its own share."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from tensorkeep.api.direct import Direct
from tensorkeep.api.reading import leased, reading
from tensorkeep.api.restoring import explained
from tensorkeep.api.run import Run
from tensorkeep.api.starting import Started
from tensorkeep.api.team import Team
from tensorkeep.catalog import runs
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.store.manifest import Label, Manifest
from tensorkeep.vault import writing
from tensorkeep.vault.jobs import Job, open_job
from tensorkeep.weights.capture import Captured
from tensorkeep.weights.joining import Joined, Share, join
from tensorkeep.weights.resharding import RankRestore
from tensorkeep.weights.shards import capture_share
from tensorkeep.weights.stored import Stored


def start_together(direct: Direct, begin: Callable[[], Started]) -> Run:
    team = Team.of_all_ranks()
    try:
        started = team.lead("start_run", begin)
        team.all("start_run", lambda: _check_same_registry(direct, started))
    except BaseException:
        team.close()
        raise
    return DistributedRun(direct, started, team)


def _check_same_registry(direct: Direct, started: Started) -> None:
    try:
        found = direct.vault.query(lambda tx: runs.of_attempt(tx, started.token))
    except NotFoundError:
        found = None
    if found is None:
        raise InvalidInputError(
            f"{direct.vault.label} is not the registry that rank 0 uses. Give every rank the same "
            "one: a folder on one host, or a postgresql:// URL on several."
        )


def save_shares(
    run: Run,
    capture: Callable[[], Captured],
    combine: Callable[[Sequence[Share]], Joined],
    step: int,
    metrics: Mapping[str, Any] | None,
    *,
    background: bool,
) -> Future[Checkpoint]:
    """Each rank writes under a job of its own. One transaction of rank 0 completes them all."""

    called = time.time()

    def store(joint: set[int], draft: writing.Draft, label: Label) -> Checkpoint:
        jobs: list[Job] = []

        def write() -> tuple[Share, writing.Written]:
            jobs.append(stack.enter_context(open_job(run._vault, "save")))
            written = writing.write_blobs(jobs[0], draft.contents)
            jobs[0].may_have_committed = True
            return Share(draft.tree, draft.tensors, joint, written.blobs), written

        def commit(parts: list[tuple[Share, writing.Written]]) -> Checkpoint:
            whole = combine([share for share, _ in parts])
            manifest = Manifest(jobs[0].id, called, label, whole.tree, whole.tensors, whole.blobs)
            written = [each for _, each in parts]
            return writing.commit(jobs[0], manifest, written, run._destination)

        with ExitStack() as stack:
            return run._team.decide("save", write, commit)

    def plan() -> tuple[Captured, Callable[[writing.Draft, Label], Checkpoint]]:
        captured = capture()
        return captured, partial(store, captured.joint)

    return run._save(plan, step, metrics, background)


class DistributedRun(Run):
    def save(
        self,
        state: Any,
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        background: bool = True,
    ) -> Future[Checkpoint]:
        capture = partial(capture_share, state, self._team.rank)
        return save_shares(self, capture, join, step, metrics, background=background)

    def _restore(self, state: Any, ref: str | None) -> Checkpoint | None:
        """No rank changes anything until all have read and checked what they need."""
        source, team, target = self._direct, self._team, self._started.target
        plan = partial(RankRestore, state=state, rank=team.rank)

        def choose() -> Checkpoint | None:
            if ref is None and not source.checkpoints(target):
                return None
            return stack.enter_context(leased(source, ref or str(target)))

        def checked(stored: Stored) -> Callable[[], None]:
            restore = plan(stored)
            return partial(restore.apply, restore.read())

        def read(ref: str) -> Callable[[], None]:
            with explained(source, ref, plan):
                return reading(source, ref, checked)

        with ExitStack() as stack:
            if checkpoint := team.lead("restore", choose):
                team.all("restore", team.all("restore", partial(read, checkpoint.ref)))
            return checkpoint
