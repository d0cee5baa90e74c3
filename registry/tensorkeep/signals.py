"""Deciding where, inside a call of ours, Python's signal handlers may run.

Python runs a handler on the main thread between any two bytecodes. The handler may raise, as that
of Ctrl-C does, or call us again, as one that saves does. No `try` or `with` block is safe from
that. So for the length of a call each handler is swapped for one that only takes a note. The real
one runs when the call ends, or sooner while the call waits for another thread and holds nothing.

Other threads never run handlers, and for them all of this does nothing.
"""

# `signal` turns each result into an enum, which makes a look at every signal 17 times as slow.
import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import inspect
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from enum import IntEnum
from functools import partial
from signal import default_int_handler
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

Handler = Callable[[int, FrameType | None], Any]
log = logging.getLogger("tensorkeep")

_NUMBERS = sorted(_signal.valid_signals())
_NOTICE_SECONDS = 1.0
_sigaction = ctypes.PyDLL(None).sigaction

HALF_WAY = "the call was stopped half way"
"""The message of a KeyboardInterrupt that the user insisted on."""


class Until(IntEnum):
    """How long handlers are put off. Inside a stricter level, a looser one changes nothing."""

    WAIT = 1
    """Until the call waits for another thread."""
    CTRL_C = 2
    """To the end of the block, but Ctrl-C stops a wait. For reads that a change will follow."""
    SECOND_CTRL_C = 3
    """To the end, unless the user insists. For while the caller's tensors are in use."""
    END = 4
    """Whatever the user presses. For what holds a lock, or must outlast another thread."""


class _State:
    level: Until | None = None
    """None outside our calls."""
    waiting = False
    """Whether handlers run at once, although this is inside a call."""
    told = False
    """Whether the user has heard that Ctrl-C must wait."""


class _Note(NamedTuple):
    handler: Handler
    frame: FrameType | None
    time: float


_state = _State()
_pending: dict[int, _Note] = {}
_handler_code: set[CodeType | None] = set()
"""The code of every handler ever seen, since one may uninstall itself before it saves."""


class _StandIn:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _may_run(self.handler):
            _run(self.handler, number, frame)
        elif _state.told and self.handler is default_int_handler and _state.level is not Until.END:
            _state.told = False
            _pending.pop(number, None)
            raise KeyboardInterrupt(HALF_WAY)
        else:
            _pending.setdefault(number, _Note(self.handler, frame, time.monotonic()))
            _tell()


def _tell() -> None:
    """Say why Ctrl-C has had no effect, once it has waited long enough to be missed."""
    pressed = [note.time for note in [*_pending.values()] if note.handler is default_int_handler]
    late = pressed and time.monotonic() - min(pressed) > _NOTICE_SECONDS
    if late and not _state.told and _state.level is not Until.END:
        _state.told = True
        log.warning("Finishing this call first. Press Ctrl-C again to stop it half way.")


def _may_run(handler: Handler) -> bool:
    level = _state.level
    admitted = level is Until.WAIT or (level is Until.CTRL_C and handler is default_int_handler)
    return level is None or (_state.waiting and admitted)


def _run(handler: Handler, number: int, frame: FrameType | None) -> None:
    if _state.level is None:
        _swap_back()  # The signal may have come while the handlers were being swapped back.
    try:
        handler(number, frame)
    finally:
        if _state.level is not None:
            _swap()  # The handler may have installed other handlers.


def _install(number: int, handler: Handler) -> None:
    """Change only Python's handler. A C library may have put its own in front, as torch does."""
    action = ctypes.create_string_buffer(512)
    _sigaction(number, None, action)
    try:
        with suppress(ValueError):  # An embedded interpreter may refuse, and gets no signals.
            _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _swap() -> None:
    for number in _NUMBERS:
        if callable(handler := _signal.getsignal(number)) and type(handler) is not _StandIn:
            _handler_code.add(_code_of(handler))
            _install(number, _StandIn(handler))


def _swap_back() -> None:
    for number in _NUMBERS:
        if type(stand_in := _signal.getsignal(number)) is _StandIn:
            _install(number, stand_in.handler)


def handler_of(number: int) -> Any:
    """The signal's handler, also while a stand-in has its place."""
    handler = _signal.getsignal(number)
    return handler.handler if type(handler) is _StandIn else handler


def take_over(number: int, handler: Handler) -> Callable[[], None]:
    """Install a handler that outlasts the call. The result puts back what was there, C's too.

    Both are for the main thread, inside a `postponed` block.
    """
    before, action = handler_of(number), ctypes.create_string_buffer(512)
    _sigaction(number, None, action)
    _handler_code.add(_code_of(handler))
    _signal.signal(number, _StandIn(handler))

    def give_back() -> None:
        _signal.signal(number, _StandIn(before) if callable(before) else before or _signal.SIG_DFL)
        _sigaction(number, action, None)

    return give_back


def _deliver() -> None:
    """As in Python, a handler that raises does not keep the others from running."""
    for number, note in [*_pending.items()]:
        if _may_run(note.handler) and _pending.pop(number, None) is not None:
            try:
                _run(note.handler, number, note.frame)
            finally:
                _deliver()


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class postponed(ContextDecorator):
    """Puts signal handlers off, for a `with` block or a decorated function."""

    def __init__(self, until: Until = Until.WAIT) -> None:
        self._until = until

    def _recreate_cm(self) -> Self:
        return type(self)(self._until)

    def __enter__(self) -> None:
        self._outer = (_state.level, _state.waiting) if on_main_thread() else None
        if self._outer:
            level, waiting = self._outer
            try:
                if level is None or waiting:
                    # Until all are swapped, handlers run as they do during a wait.
                    vars(_state).update(level=level or Until.WAIT, waiting=True)
                    _swap()
                vars(_state).update(level=max(self._until, level or Until.WAIT), waiting=False)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        if self._outer:
            level, waiting = self._outer
            try:
                _state.level, _state.waiting = level, waiting
                if level is None:
                    _state.told = False
                    _swap_back()
            finally:
                _deliver()


def waiting(wait: Callable[[], bool]) -> bool:
    """Call `wait`, which must be short and hold nothing, with the handlers that may run then."""
    if not on_main_thread():
        return wait()
    before = _state.waiting
    try:
        _state.waiting = True
        _deliver()
        ended = wait()
    finally:
        _state.waiting = before
    if not ended:
        _tell()
    return ended


def uses_tensors() -> bool:
    """Whether this thread is in a block whose work may read or write the caller's tensors."""
    return on_main_thread() and (_state.level or 0) >= Until.SECOND_CTRL_C


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(inspect.unwrap(function), "__code__", None)


def in_handler() -> bool:
    """Whether a signal handler made the present call, which must be `postponed`."""
    if not on_main_thread():
        return False
    frame: FrameType | None = sys._getframe() if _handler_code - {None} else None
    while frame and frame.f_code not in _handler_code:
        frame = frame.f_back
    return frame is not None


def _send_again(numbers: list[int]) -> None:
    time.sleep(0.01)
    for number in numbers:
        _thread.interrupt_main(number)  # type: ignore[arg-type]


def postpone_during_forks() -> None:
    """Keep handlers away from locks that the fork hooks registered so far hold."""
    blocks = threading.local()

    def before() -> None:
        blocks.open = None
        (block := postponed(Until.END)).__enter__()
        blocks.open = block

    def in_parent() -> None:
        if blocks.open:
            # Python ignores what a fork hook raises, so the handlers must run after it.
            if on_main_thread() and (numbers := [*_pending]):
                _pending.clear()
                _thread.start_new_thread(_send_again, (numbers,))
            blocks.open.__exit__()

    os.register_at_fork(before=before, after_in_parent=in_parent)


def _after_fork_in_child() -> None:
    _pending.clear()
    vars(_state).clear()
    _swap_back()


os.register_at_fork(after_in_child=_after_fork_in_child)
