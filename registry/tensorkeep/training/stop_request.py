"""Listening for the signals that ask a training to stop."""

import _thread
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from weakref import WeakSet

from tensorkeep import signals
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.errors import InvalidInputError
from tensorkeep.signals import Until, postponed

log = logging.getLogger("tensorkeep")

StopOn = Iterable[int | str] | int | str | None
_FATAL = {"SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT"}
_LOADERS = ("torch.utils.data.", "torchdata.")


def parse_signals(stop_on: StopOn) -> tuple[signal.Signals, ...]:
    if stop_on is None:
        return ()
    several = isinstance(stop_on, Iterable) and not isinstance(stop_on, str | bytes)
    return tuple(dict.fromkeys(map(_signal_of, stop_on if several else [stop_on])))  # type: ignore[arg-type]


def _signal_of(given: object) -> signal.Signals:
    found = None
    if isinstance(given, str):
        found = signal.Signals.__members__.get("SIG" + given.upper().removeprefix("SIG"))
    elif type(given) in (int, signal.Signals):
        found = next((each for each in signal.Signals if each == given), None)
    if found is None:
        raise InvalidInputError(
            f'`stop_on` takes signals, such as [signal.SIGTERM, "SIGUSR1"]; got {given!r:.80}.'
        )
    if found.name in _FATAL:
        raise InvalidInputError(
            f"A process cannot go on to save after {found.name}. Give `stop_on` the signal that "
            "comes as a warning, such as SIGTERM or SIGUSR1."
        )
    return found


class StopRequest:
    """Notes the signals in `stop_on`, from now until `close`."""

    @postponed()
    def __init__(self, stop_on: StopOn) -> None:
        self.signals = parse_signals(stop_on)
        self.came = 0
        """The number of the first that reached this process."""
        self.answer: bool | None = None
        """What `check` last said; None if it was never called."""
        if self.signals and not signals.on_main_thread():
            raise InvalidInputError(
                "`stop_on` works only on the main thread, where Python handles signals. Start the "
                "run there; other threads may then use it."
            )
        self._listeners = [_listener_for(number) for number in self.signals]
        for listener in self._listeners:
            listener.requests.add(self)

    def check(self, ranks: Ranks) -> bool:
        """Whether a signal has reached any of the ranks, all of which must call this."""
        number = ranks.highest(self.came)
        if number and not self.answer and ranks.rank == 0:
            log.warning("%s asked the training to stop.", signal.Signals(number).name)
        self.answer = bool(number)
        return self.answer

    def close(self) -> None:
        for listener in self._listeners:
            listener.drop(self)


class _Listener:
    """A handler in front of the one that was there, which it still calls.

    Only the handler in front can be removed, and only on the main thread. So one that has no
    requests may stay in place, or be put back by whoever replaced it. It then acts as if gone.
    """

    def __init__(self, number: int) -> None:
        self.number, self._previous = number, signals.handler_of(number)
        self.requests: set[StopRequest] = set()
        self._give_back = signals.take_over(number, self)
        _listeners.add(self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        requests = [*self.requests]
        if not requests and self.drop():
            signal.raise_signal(number)
            return
        for request in requests:
            request.came = request.came or number
        if number == signal.SIGINT:
            self.drop(*requests)  # A second Ctrl-C is an ordinary one.
        if callable(self._previous) and not (
            requests and self._previous is signal.default_int_handler
        ):
            self._previous(number, frame)

    @postponed(Until.END)
    def drop(self, *requests: StopRequest) -> bool:
        """Stop telling these. True if none is left, and the earlier handler is back."""
        self.requests.difference_update(requests)
        in_front = signals.on_main_thread() and signals.handler_of(self.number) is self
        if self.requests or not in_front:
            return False
        self._give_back()
        return True


def _listener_for(number: int) -> _Listener:
    front = signals.handler_of(number)
    return front if isinstance(front, _Listener) else _Listener(number)


# A scheduler may signal every process of a job. Forked children inherit the listeners, and so
# outlive that. SIGTERM is the exception, since `Process.terminate` must go on working.

_listeners: WeakSet[_Listener] = WeakSet()
_forking = threading.local()


def _for_sigterm() -> list[_Listener]:
    return [each for each in [*_listeners] if each.number == signal.SIGTERM and each.requests]


def _before_fork() -> None:
    """Hold SIGTERM back until the child is ready for it."""
    _forking.parent = os.getpid()
    _forking.mask = None
    if _for_sigterm():
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _restore_mask() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _forking.mask is not None and hasattr(signal, "sigwaitinfo") and _forked_by_a_loader():
        # torch gives a worker a handler that dies, and the trainer then raises before it can save.
        # A blocked signal never reaches that handler.
        _thread.start_new_thread(_exit_when_told_by, (_forking.parent,))
        return
    for listener in _for_sigterm():
        listener.drop(*listener.requests)
    _restore_mask()


def _forked_by_a_loader() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_LOADERS):
        frame = frame.f_back
    return frame is not None


def _exit_when_told_by(parent: int) -> None:
    """Exit on the parent's SIGTERM, or on anyone's once the parent has gone."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)


os.register_at_fork(
    before=_before_fork, after_in_parent=_restore_mask, after_in_child=_after_fork_in_child
)
