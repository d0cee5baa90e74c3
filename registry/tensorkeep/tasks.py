"""Work on other threads, which no signal handler can interrupt.

The main thread hands over whatever takes a lock, a connection or a transaction, and only waits.
So Ctrl-C is answered while a server is silent, and a handler that saves finds nothing in its way.
"""

import _thread
import contextvars
import inspect
import logging
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from queue import Empty, SimpleQueue
from typing import Any, Generic, ParamSpec, TypeVar

from tensorkeep import signals
from tensorkeep.signals import Until, postponed

T = TypeVar("T")
P = ParamSpec("P")
Progress = Callable[[int, int], None]
"""Is given how much is done, and how much there is in all."""
log = logging.getLogger("tensorkeep")

_POLL_SECONDS = 0.05
"""A signal that lands on another thread does not wake the main one, so no wait is longer."""
_IDLE_SECONDS = 2.0
_WIND_DOWN_SECONDS = 2.0


class _Flags:
    """What a task's caller and its work tell each other."""

    def __init__(self) -> None:
        self.abandoned = False
        self.moving: list[None] = []
        """An item for each open `moving_bytes` block: a count that is safe between threads."""


_current: contextvars.ContextVar[_Flags | None] = contextvars.ContextVar("task", default=None)
_failures: contextvars.ContextVar[Sized] = contextvars.ContextVar("failures", default=())
_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


class _Abandoned(BaseException):
    """Unwinds a task whose caller was interrupted."""


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # Someone has just taken this thread, and work is coming.
                _idle.remove(inbox)
                return
        else:
            work()
            del work  # It may hold a staging buffer.
            _idle.append(inbox)


def _start(work: Callable[[], None]) -> None:
    """Give the work a thread of its own. In a queue, it could be behind a task that awaits it."""
    try:
        _idle.pop().put(work)
        return
    except IndexError:
        inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
    inbox.put(work)
    try:
        threading.Thread(target=_serve, args=[inbox], name="tensorkeep-task", daemon=True).start()
    except RuntimeError:  # No new threads while the interpreter exits.
        with postponed(Until.END):
            work()


class Task(Future[T]):
    """The future of `work`, which starts at once. Its methods are safe from signal handlers."""

    @postponed()
    def __init__(self, work: Callable[[], T], after: threading.Event | None = None) -> None:
        """Its callbacks wait for `after`, which is another task's `called_back`."""
        super().__init__()
        self.called_back = threading.Event()
        self._flags, self._ended = _Flags(), False
        # Waiting on a bare lock runs no Python code, unlike waiting on the future's condition.
        self._end = threading.Lock()
        self._end.acquire()
        self.set_running_or_notify_cancel()
        super().add_done_callback(Task._wake)
        if after:
            super().add_done_callback(lambda _: after.wait())
        _start(partial(contextvars.copy_context().run, self._run, work))

    def _run(self, work: Callable[[], T]) -> None:
        _current.set(self._flags)
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)
        self.called_back.set()
        del self  # Or an error would keep its own traceback, and all that it holds, alive.

    def _wake(self: Any) -> None:
        self._ended = True
        self._end.release()

    def _pause(self, seconds: float) -> bool:
        if not self._ended and self._end.acquire(timeout=seconds):
            self._end.release()
        return self._ended

    @postponed()
    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended. Signal handlers may run meanwhile."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            signals.waiting(partial(self._pause, min(left, _POLL_SECONDS)))
            check_abandoned()
        return self._ended

    def abandon(self) -> None:
        """Make the work fail at its next `check_abandoned`, and give it time to tidy up."""
        self._flags.abandoned, shared = True, signals.uses_tensors()
        with postponed(Until.END):
            self.wait(_WIND_DOWN_SECONDS)
            while shared and self._flags.moving:
                self.wait(_POLL_SECONDS)

    @postponed()
    def result(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        try:
            return super().result(0)
        finally:
            del self

    @postponed()
    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        return super().exception(0)

    done = postponed()(Future.done)
    running = postponed()(Future.running)
    cancel = postponed()(Future.cancel)
    cancelled = postponed()(Future.cancelled)
    add_done_callback = postponed()(Future.add_done_callback)


def check_abandoned() -> None:
    """Raise if this task's caller was interrupted. Long work calls it wherever it may fail.

    It raises only once, so that the clean-up can run. It also raises in a `failing_with` block.
    """
    if _failures.get():
        raise _Abandoned
    if (flags := _current.get()) and flags.abandoned:
        flags.abandoned = False
        raise _Abandoned


@contextmanager
def failing_with(failures: Sized) -> Iterator[None]:
    """For one of several threads: `check_abandoned` raises once another has noted a failure."""
    before = _failures.set(failures)
    try:
        yield
    finally:
        _failures.reset(before)


@contextmanager
def moving_bytes() -> Iterator[None]:
    """For work that may use the caller's tensors, and so is waited for even when abandoned."""
    moving = flags.moving if (flags := _current.get()) else []
    moving.append(None)
    try:
        yield
    finally:
        moving.pop()


def aside(work: Callable[[], T], meanwhile: Callable[[], object] = lambda: None) -> T:
    """Do `work` off the main thread. `meanwhile` is called now and then while that waits."""
    if not signals.on_main_thread() or sys.is_finalizing():
        return work()
    with postponed():
        task = Task(work)
        try:
            while not task.wait(_POLL_SECONDS):
                meanwhile()
        except BaseException:
            task.abandon()
            raise
        try:
            return task.result()
        finally:
            del task


def detached(function: Callable[P, T]) -> Callable[P, T]:
    """Run each call of the function `aside`. It must not touch the caller's tensors."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        return aside(partial(function, *arguments, **options))

    return call


class Detached:
    """A base class that makes each public method of its subclasses `detached`."""

    def __init_subclass__(cls) -> None:
        for name, member in [*vars(cls).items()]:
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, detached(member))


def aside_with_progress(work: Callable[[Progress | None], T], progress: Progress | None) -> T:
    """Do `work` aside, and pass on what it reports to `progress` on the caller's own thread."""
    if progress is None or not signals.on_main_thread():
        return aside(partial(work, progress))
    reports: deque[tuple[int, int]] = deque()

    def tell() -> None:
        while reports:
            progress(*reports.popleft())

    result = aside(partial(work, lambda *at: reports.append(at)), tell)
    tell()
    return result


class entered_aside(Generic[T]):
    """Enters and leaves `context` off the main thread. It is not told of the block's errors."""

    def __init__(self, context: AbstractContextManager[T]) -> None:
        stack, turn = ExitStack(), threading.Lock()

        def enter() -> T:
            with turn:
                return stack.enter_context(context)

        def leave() -> None:
            with turn:
                stack.close()

        self._enter, self._leave, self._turn = enter, leave, turn
        # Leaves the context if `__exit__` is never reached. That needs a new thread, since the
        # garbage collector may run in the middle of a transaction.
        self._dropped = weakref.finalize(self, _thread.start_new_thread, leave, ())
        self._dropped.atexit = False

    def __enter__(self) -> T:
        try:
            return aside(self._enter)
        except BaseException:
            if self._turn.locked():
                self._dropped()  # It is still being entered, and is left as soon as it has been.
            else:
                self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            aside(self._leave)
            self._dropped.detach()
        finally:
            self._dropped()


_relaying = contextvars.ContextVar("relaying", default=False)


def _relay(record: logging.LogRecord) -> bool:
    """Log from yet another thread, and wait only briefly for it.

    A signal handler that waits for this thread may have interrupted logging, and hold its lock.
    """
    if signals.on_main_thread() or _relaying.get():
        return True

    def emit() -> None:
        _relaying.set(True)
        log.handle(record)

    Task(emit).called_back.wait(_WIND_DOWN_SECONDS)
    return False


log.addFilter(_relay)
