"""`Run`: what training code holds."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from munch import Munch

from tensorkeep import configs
from tensorkeep.api.background import Chore, Worker
from tensorkeep.api.direct import Direct
from tensorkeep.api.starting import Started
from tensorkeep.api.team import Team
from tensorkeep.catalog import messages, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, TensorkeepError
from tensorkeep.maintenance import prune
from tensorkeep.metrics.recorder import Recorder
from tensorkeep.metrics.stats import Stats
from tensorkeep.metrics.values import as_floats, gather
from tensorkeep.records import Checkpoint, RunStatus
from tensorkeep.refs import check_step, ref_text
from tensorkeep.settings import lifetime
from tensorkeep.store.manifest import Label
from tensorkeep.vault import writing

if TYPE_CHECKING:
    from tensorkeep.weights.capture import Captured
    from tensorkeep.weights.staging import Staging

log = logging.getLogger("tensorkeep")

_FLUSH_SECONDS = 1.0
_OWNER_CHECK_SECONDS = 0.25
"""How long `save` waits to hear that the run is still its own. The commit checks in any case."""

_open: set["Run"] = set()


class Run:
    """A run that this process owns. `Registry.start_run` makes one."""

    def __init__(self, direct: Direct, started: Started, team: Team | None = None) -> None:
        self.name: str = started.target.run or ""
        self.project: str = started.target.project
        self.config: Munch = configs.as_munch(started.config)
        self.stats = Stats()
        self._direct, self._vault, self._started = direct, direct.vault, started
        self._destination = writing.Destination(started.run_id, started.token)
        self._team = team or Team()
        self._leads = self._team.rank == 0
        """Only rank 0 records metrics, prunes, mirrors and ends the run."""
        self._process = os.getpid()
        self._closed = self._saving = False
        self._lock = threading.RLock()
        self._recorder = Recorder(self._vault.database, started.run_id, started.segment)
        self._staging: Staging | None = None
        self._in_flight: Future[Checkpoint] | None = None
        self._warned: set[str] = set()
        self._beat = time.monotonic()
        self._saver = Worker("save")
        self._pruner = Chore("pruning", self._prune)
        interval = min(_FLUSH_SECONDS, lifetime() / 4) if self._leads else None
        self._ticker = Chore("writing of metrics", self._tick, interval)
        _open.add(self)
        if multiprocessing.parent_process():
            # Such a process ends without running what `atexit` holds.
            multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
        if self._leads:
            direct.mirror.wake()

    def __repr__(self) -> str:
        return f"Run({str(self._started.target)!r})"

    def log(self, metrics: Mapping[str, Any], *, step: int) -> None:
        """Buffer numbers, NumPy scalars or one-element tensors, and feed them to `stats`."""
        self._check_open()
        values, step = gather(metrics), check_step(step)
        if self._leads:
            self._recorder.add(values, step)
        self.stats._add(values)

    def save(
        self,
        state: Any,
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        background: bool = True,
    ) -> Future[Checkpoint]:
        """Returns once the state is copied. The future resolves once the checkpoint is durable.

        With `background=False` there is no copy, and this returns once it is durable.
        """
        from tensorkeep.weights.capture import capture

        called = time.time()

        def store(draft: writing.Draft, label: Label) -> Checkpoint:
            return writing.save(self._vault, draft, label, self._destination, called)

        return self._save(lambda: (capture(state), store), step, metrics, background)

    def _save(
        self,
        plan: Callable[[], tuple["Captured", Callable[[writing.Draft, Label], Checkpoint]]],
        step: int,
        metrics: Mapping[str, Any] | None,
        background: bool,
    ) -> Future[Checkpoint]:
        """`plan` captures the state, and says how to store it."""

        def prepare() -> tuple[Callable[[], Checkpoint], dict[str, float]]:
            label = self._started.label(check_step(step), as_floats(metrics))
            captured, store = plan()
            self._await_save()
            return partial(store, self._draft(captured, background), label), label.metrics

        with self._lock:
            self._check_open()
            # A signal handler may save in the middle of a save, and must leave its buffer alone.
            nested, self._saving = self._saving, True
            if nested and self._team.size > 1:
                raise ConflictError(
                    "`save` was called inside another save, which the other ranks cannot follow. "
                    "Have the signal handler set a flag, and save from the training loop."
                )
            background = background and not nested
            try:
                if self._team.size > 1:
                    self._let_save_end()  # It talks to the other ranks until then.
                write, values = self._team.all(f"save at step {step}", prepare)
                self._check_open()
                if self._leads:
                    self._recorder.add(dict(values), check_step(step))
                return self._store(write, background)
            finally:
                self._saving = nested

    def _draft(self, captured: "Captured", background: bool) -> writing.Draft:
        from tensorkeep.weights.staging import Staging, streamed

        owned = self._saver.submit(self._check_owner)
        if background:
            self._staging = self._staging or Staging()
            draft = self._staging.copy(captured)
        else:
            draft = streamed(captured)
        futures.wait([owned], _OWNER_CHECK_SECONDS)
        if owned.done() and isinstance(owned.exception(), ConflictError):
            owned.result()
        return draft

    def _store(self, write: Callable[[], Checkpoint], background: bool) -> Future[Checkpoint]:
        def task() -> Checkpoint:
            checkpoint = write()
            if self._leads:
                self._pruner.wake()
                self._direct.mirror.wake()
            return checkpoint

        future = self._in_flight = self._saver.submit(task)
        if not background:
            try:
                self._await_save()
            finally:
                # After Ctrl-C too, the caller's tensors are still being read until then.
                futures.wait([future])
        return future

    def _let_save_end(self) -> None:
        if self._in_flight:
            futures.wait([self._in_flight])

    def _await_save(self) -> None:
        """Wait for the save in flight, and raise its failure, once."""
        if future := self._in_flight:
            error = future.exception()
            self._in_flight = None
            if error:
                raise error

    def restore(self, state: Any, ref: str | Checkpoint | None = None) -> Checkpoint | None:
        """Load the latest checkpoint, or `ref`, into the objects of `state`.

        Its plain values are replaced. The result is None only if the run has no checkpoint.
        """
        with self._lock:
            self._check_open()
            self._let_save_end()
            if checkpoint := self._restore(state, None if ref is None else ref_text(ref)):
                self._resumed_from(checkpoint)
            return checkpoint

    def _restore(self, state: Any, ref: str | None) -> Checkpoint | None:
        from tensorkeep.api.restoring import restore

        return restore(self._direct, self._started.target, state, ref)

    def _resumed_from(self, checkpoint: Checkpoint) -> None:
        if not self._leads or (checkpoint.project, checkpoint.run) != (self.project, self.name):
            return
        self._vault.database.retried(lambda: self._recorder.restored(checkpoint))
        self._vault.changed(lambda tx: runs.note_restore(tx, self._started.token, checkpoint.step))

    def attach_samples(self, path: str | os.PathLike[str], *, step: int | None = None) -> None:
        """Store a copy of an HDF5 file with the run. It is durable when this returns."""
        from tensorkeep.api.attachments import draft_of

        self._check_open()
        label = self._started.label(None if step is None else check_step(step), {}, Path(path).name)
        writing.save(self._vault, draft_of(Path(path)), label, self._destination)

    def close(self) -> None:
        """Wait for the saves and the pruning, and write the last metrics."""
        self._close("finished")

    def _close(self, status: RunStatus) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            if self._closed:
                return
            if self._in_flight and self._in_flight.exception():
                status = "failed"
            self._closed = True
            _open.discard(self)
            try:
                self._end(status)
            finally:
                self._await_save()

    def _end(self, status: RunStatus) -> None:
        def change(tx: Tx) -> None:
            if runs.end(tx, self._started.run_id, self._started.token, status):
                messages.leave(tx, self._started.run_id, "ended", status=status)

        self._saver.stop()
        self._team.close()
        self._staging = None
        self._pruner.stop()
        self._ticker.stop()
        if not self._leads:
            return
        self._vault.database.retried(self._recorder.flush)
        self._vault.changed(change)
        self._direct.mirror.finish(self._started.run_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None or not _is_failure(error):
            self.close()
            return
        try:
            self._close("failed")
        except TensorkeepError as also:
            # The error that ended the block is the one to raise; this one goes with it.
            if str(also) != str(error):
                error.add_note(f"Closing run {self._started.target} failed too: {also}")
                log.error("%s", also)

    def _check_open(self) -> None:
        if self._closed:
            raise ConflictError(
                f"Run {self._started.target} is closed. start_run(..., resume=True) continues it."
            )
        if os.getpid() != self._process:
            raise ConflictError(
                f"Run {self._started.target} belongs to the process that started it, not to this "
                "forked one. Log and save from there."
            )

    def _check_owner(self) -> None:
        with self._vault.read() as tx:
            runs.check_owner(tx, self._started.run_id, self._started.token)

    def _tick(self) -> None:
        if time.monotonic() - self._beat > lifetime() / 5:
            with self._vault.database.write() as tx:
                runs.heartbeat(tx, self._started.run_id, self._started.token)
            self._beat = time.monotonic()
        if self._recorder.flush():
            self._direct.mirror.wake()

    def _prune(self) -> None:
        warnings = prune.routine(self._vault, self._started.target, self._direct.mirror.registered)
        for warning in warnings:
            # The figures after the colon change from save to save; the warning is the same.
            if (gist := warning.partition(":")[0]) not in self._warned:
                self._warned.add(gist)
                log.warning("%s", warning)


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def flush_own(run: object) -> None:
    """Write what this process has logged to a run, so that it can read it back at once."""
    for each in list(_open):
        if each._started.target == run and each._process == os.getpid():
            each._recorder.flush()


@atexit.register
def _close_at_exit() -> None:
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    crashed = _is_failure(error)
    for run in list(_open):
        try:
            run._close("failed" if crashed else "finished")
        except TensorkeepError as error:
            log.error("Run %s did not close cleanly: %s", run._started.target, error)
