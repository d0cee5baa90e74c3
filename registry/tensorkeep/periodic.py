"""Work that is repeated in the background: flushes, heartbeats and renewals."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tensorkeep.errors import TensorkeepError
from tensorkeep.settings import lifetime

log = logging.getLogger("tensorkeep")


class PeriodicTask(AbstractContextManager["PeriodicTask"]):
    """Calls `action` on a thread at an interval, from now until its `with` block ends."""

    def __init__(self, action: Callable[[], object], seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._loop, args=[action, seconds], name="tensorkeep-periodic", daemon=True
        )
        # No thread starts while the interpreter exits; what it would renew is then short-lived.
        with suppress(RuntimeError):
            self._thread.start()

    def _loop(self, action: Callable[[], object], seconds: float) -> None:
        while not self._stopped.wait(seconds):
            try:
                action()
            except TensorkeepError as error:
                log.debug("A renewal failed and will be tried again: %s", error)

    def __exit__(self, *_: object) -> None:
        """Waits for a call that is under way, which might otherwise retake a released hold."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()


def warning_on_failure(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """For work that has no caller to raise to. Of several failures in a row, it logs the first."""
    failing = False

    def call() -> None:
        nonlocal failing
        try:
            action()
            failing = False
        except Exception as error:
            if not failing:
                unforeseen = not isinstance(error, TensorkeepError)
                message = "The %s failed and will be tried again: %s"
                log.warning(message, name, error, exc_info=unforeseen)
            failing = True

    return call


@contextmanager
def held(renew: Callable[[], object], release: Callable[[], object]) -> Iterator[None]:
    """Renew a hold that was just taken, and release it afterwards, but not from a fork."""
    process = os.getpid()
    try:
        with PeriodicTask(renew, lifetime() / 4):
            yield
    finally:
        try:
            if os.getpid() == process:
                release()
        except TensorkeepError as error:
            log.debug("A hold was not released and will expire: %s", error)
