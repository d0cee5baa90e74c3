"""The state of a run that this process owns: its saves, its metrics and its end.

All that `save` needs is imported here: a handler that saves may have interrupted an import.
"""

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy.random  # noqa: F401

from tensorkeep.backend.interface import Backend, RunHandle
from tensorkeep.backend.names import Followed
from tensorkeep.distributed.join import join
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.distributed.shards import capture_share
from tensorkeep.distributed.shared_run import Combine, save_together
from tensorkeep.errors import ConflictError, TensorkeepError
from tensorkeep.metrics.values import as_floats
from tensorkeep.periodic import PeriodicTask, warning_on_failure
from tensorkeep.records import Checkpoint, RunStatus
from tensorkeep.refs import Target, check_step
from tensorkeep.settings import lifetime
from tensorkeep.signals import HALF_WAY, Until, in_handler, postponed
from tensorkeep.store.draft import Draft
from tensorkeep.tasks import Task, detached
from tensorkeep.training.open_runs import OPEN, await_saves_for
from tensorkeep.training.recorder import Recorder
from tensorkeep.training.restore import restore, restore_together
from tensorkeep.training.stop_request import StopRequest
from tensorkeep.weights.save.capture import Captured, capture
from tensorkeep.weights.save.staging_buffer import StagingBuffer, streamed

log = logging.getLogger("tensorkeep")

_FLUSH_SECONDS = 1.0
_OWNER_CHECK_SECONDS = 0.25
"""How long `save` waits to hear that the run is still its own. The commit checks in any case."""


class OwnedRun:
    def __init__(
        self,
        backend: Backend,
        handle: RunHandle,
        stop: StopRequest,
        ranks: Ranks | None = None,
        stop_ranks: Ranks | None = None,
    ) -> None:
        """With `ranks`, even of one process, states are saved and restored in shares.

        `stop_ranks` are the same in a second group, where `should_stop` never meets a save.
        """
        self._stop, self._stop_ranks = stop, stop_ranks or Ranks()
        self.backend, self.handle = backend, handle
        self._followed = Followed(backend.runs, handle.target, handle.key)
        self.ranks, self._in_shares = ranks or Ranks(), ranks is not None
        self.leads = self.ranks.rank == 0
        """Only rank 0 records metrics and ends the run."""
        self.recorder = Recorder(backend.runs, handle)
        self._process = os.getpid()
        self._saving = self._half_restored = False
        self._closing: Task[None] | None = None
        self._lock = threading.RLock()
        self._staging: StagingBuffer | None = None
        self._in_flight: Task[Checkpoint] | None = None
        self._called_back: deque[threading.Event] = deque(maxlen=2)
        """For each of the last two saves: set once the user's callbacks on its future have run."""
        self._overwrites = handle.overwrote and self.leads
        """Whether to warn at the first save. A restore shows that the new config is meant."""
        self._parents: tuple[str, ...] = ()
        self._saved_step: int | None = None
        """The step of the last save; None if there was none since the last restore."""
        self._beat = time.monotonic()
        tick = warning_on_failure("writing of metrics", self._tick)
        interval = min(_FLUSH_SECONDS, lifetime() / 4)
        self._ticker = PeriodicTask(tick, interval) if self.leads else None
        OPEN.add(self)
        if multiprocessing.parent_process():
            # A multiprocessing child ends without running what `atexit` holds.
            multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)

    @property
    def target(self) -> Target:
        """Its name, as last heard."""
        return self.handle.target

    def follow(self) -> None:
        """Hear whether it was renamed."""
        self.handle = replace(self.handle, target=self._followed.look())

    def save(
        self, state: Any, step: int, metrics: Mapping[str, Any] | None, background: bool
    ) -> Future[Checkpoint]:
        if self._in_shares:
            share = partial(capture_share, state, self.ranks.rank)
            return self.save_captured(share, join, step, metrics, background)
        return self.save_captured(partial(capture, state), None, step, metrics, background)

    @postponed()
    def save_captured(
        self,
        take: Callable[[], Captured],
        combine: Combine | None,
        step: int,
        metrics: Mapping[str, Any] | None,
        background: bool,
    ) -> Future[Checkpoint]:
        """`take` captures the state; with `combine`, this rank's share of it."""
        called = time.time()

        def prepare() -> tuple[Callable[[], Checkpoint], dict[str, float]]:
            label = self.handle.label(check_step(step), as_floats(metrics))
            label, captured = replace(label, parents=self._parents), take()
            self._raise_failed_save()
            what = self.handle, self._draft(captured, background), label, called
            if combine is None:
                return partial(self.backend.bytes.save, *what), label.metrics
            how = self.ranks, captured.joint, combine
            return partial(save_together, self.backend, *what, *how), label.metrics

        self.check_open()  # A forked process would wait for ever for its parent's save.
        with self._lock:
            self.let_save_end()
            self.check_open()
            # A `state_dict` method may call `save` in the middle of a save. The inner one is
            # streamed, since the outer one is using the staging buffer.
            if (nested := self._saving) and self.ranks.size > 1:
                raise ConflictError(
                    "`save` was called inside another save, which the other ranks cannot follow."
                )
            if self._half_restored:
                raise ConflictError(
                    "A restore was stopped half way, so the state may mix two checkpoints. "
                    "Call `restore` again before you save."
                )
            background = background and not nested
            with postponed(Until.SECOND_CTRL_C):
                self._saving = True
                try:
                    write, values = self.ranks.all(f"save at step {step}", prepare)
                    self.check_open()
                    if self.leads:
                        self.recorder.add(dict(values), check_step(step))
                    self._warn_of_overwriting()
                    self._saved_step = check_step(step)
                    return self._store(write, wait=not background or in_handler())
                finally:
                    self._saving = nested

    def _warn_of_overwriting(self) -> None:
        if self._overwrites:
            self._overwrites = False
            log.warning(
                "Run %(run)s has checkpoints from another config, and none was restored. They "
                "still count, so %(run)s@best and the policy may choose them over the new ones. "
                "Give this experiment another name (or `overwrite: false`), call `restore` to "
                "continue the old one, or remove its checkpoints with `tensorkeep rm`.",
                {"run": self.target.short},
            )

    def _draft(self, captured: Captured, background: bool) -> Draft:
        owned = Task(partial(self.backend.runs.check_owner, self.handle))
        if background:
            self._staging = self._staging or StagingBuffer()
            draft = self._staging.copy(captured)
        else:
            draft = streamed(captured)
        if owned.wait(_OWNER_CHECK_SECONDS) and isinstance(owned.exception(), ConflictError):
            owned.result()
        return draft

    def _store(self, write: Callable[[], Checkpoint], *, wait: bool) -> Future[Checkpoint]:
        # The buffer is put aside until `_in_flight` is set. If an error comes in between, the
        # next save would not wait for this one, and so must get a buffer of its own.
        staging, self._staging = self._staging, None
        saving = self._in_flight = Task(write, self._called_back[-1] if self._called_back else None)
        self._staging = staging
        self._called_back.append(saving.called_back)
        if wait:
            try:
                saving.wait()
            except KeyboardInterrupt:
                # The tensors may change from here on. An abandoned save never commits.
                saving.abandon()
                raise
            self._raise_failed_save()
        return saving

    def attach(self, draft: Draft, name: str, step: int | None, *, plain: bool = False) -> None:
        """Store an attachment. It is durable on return, and the run's policy is applied after."""
        self.check_open()
        if step != self._saved_step:
            # Else `samples_last` could take an earlier one, just before its checkpoint is there.
            self.let_save_end()
        label = replace(self.handle.label(step, {}, name), plain=plain)
        self.backend.bytes.save(self.handle, draft, label, None)

    def let_save_end(self) -> None:
        # A signal handler may start another one meanwhile.
        while (saving := self._in_flight) and not saving.done():
            saving.wait()

    def _raise_failed_save(self) -> None:
        """Raise the failure of the last save, once."""
        saving, self._in_flight = self._in_flight, None
        if saving and isinstance(error := saving.exception(), Exception):
            raise error

    @postponed()
    def restore(self, state: Any, ref: str | None) -> Checkpoint | None:
        with self._lock:
            if ref:
                await_saves_for(ref)
            self.let_save_end()
            self.check_open()
            self.follow()
            # A handler that saved now would store the unrestored state as `@latest`.
            with postponed(Until.CTRL_C):
                try:
                    if self._in_shares:
                        checkpoint = restore_together(
                            self.backend, self.ranks, self.target, state, ref
                        )
                    else:
                        checkpoint = restore(self.backend, self.target, state, ref)
                except KeyboardInterrupt as stop:
                    self._half_restored |= stop.args == (HALF_WAY,)
                    raise
                if checkpoint:
                    self._half_restored = False
                    self.resumed_from(checkpoint)
            return checkpoint

    @postponed(Until.SECOND_CTRL_C)
    @detached
    def resumed_from(self, checkpoint: Checkpoint) -> None:
        if Target(checkpoint.project, checkpoint.run) != self.target:
            self.follow()
        own = Target(checkpoint.project, checkpoint.run) == self.target
        # Restores with no save between them add up, as those of a student and its teacher do.
        before = self._parents if self._saved_step is None else ()
        origins = checkpoint.parents if own else (checkpoint.ref,)
        self._parents, self._saved_step = tuple(dict.fromkeys((*before, *origins))), None
        if self.leads and own:
            self._overwrites = False
            self.recorder.begin_segment(checkpoint)

    def should_stop(self) -> bool:
        if self._stop_ranks.size > 1 and (self._closing or os.getpid() != self._process):
            return bool(self._stop.answer)  # The other ranks can no longer be asked.
        return self._stop.check(self._stop_ranks)

    def status_after(self, error: BaseException | None) -> RunStatus:
        """The status of a run that ends now, by this exception if any."""
        stop = self._stop
        if isinstance(error, KeyboardInterrupt):
            return "interrupted"
        if isinstance(error, SystemExit):
            if stop.came or stop.answer:
                return "interrupted"
            return "failed" if error.code else "finished"
        if error is not None:
            return "failed"
        # A loop that was last told to go on has reached its own end, whatever came since.
        return "interrupted" if (stop.came if stop.answer is None else stop.answer) else "finished"

    @postponed()
    def close(self, status: RunStatus) -> None:
        """Once begun, closing goes on after Ctrl-C, and the next call waits for it again."""
        if self not in OPEN:
            return
        with self._lock:
            try:
                self.let_save_end()  # Signal handlers may save until `_closing` is set.
            finally:
                closing = self._closing = self._closing or Task(partial(self._end, status))
            closing.wait()
            if self in OPEN:
                OPEN.discard(self)
                self._stop.close()
                try:
                    closing.result()
                finally:
                    self._raise_failed_save()

    def _end(self, status: RunStatus) -> None:
        if self._in_flight and isinstance(self._in_flight.exception(), Exception):
            status = "failed"
        if len(self._called_back) > 1:
            # Not for the last save's callbacks: one of them may be what called `close`.
            self._called_back[0].wait()

        self.ranks.close()
        self._stop_ranks.close()
        self._staging = None
        if self._ticker:
            with self._ticker:  # Heartbeats go on while the last pruning is waited for.
                self.recorder.flush(retry=True)
                self.backend.runs.end(self.handle, status)

    def check_open(self) -> None:
        if self._closing:
            raise ConflictError(
                f"Run {self.target} is closed. start_run(..., resume=True) continues it."
            )
        if os.getpid() != self._process:
            raise ConflictError(
                f"Run {self.target} belongs to the process that started it, not to this "
                "forked one. Log and save from there."
            )

    def _tick(self) -> None:
        if time.monotonic() - self._beat > lifetime() / 5:
            self.backend.runs.heartbeat(self.handle)
            self._beat = time.monotonic()
            self.follow()
        self.recorder.flush()


@atexit.register
def _close_at_exit() -> None:
    cause = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    for run in list(OPEN):
        try:
            run.close(run.status_after(cause))
        except TensorkeepError as error:
            log.error("Run %s did not close cleanly: %s", run.target, error)
