"""The scheduler's passes, on a thread beside the server."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tensorkeep.tasks import Task

log = logging.getLogger("tensorkeep")


@contextmanager
def scheduled(one_pass: Callable[[], object], interval: timedelta) -> Iterator[None]:
    """Call `one_pass` now and at each interval. The block's end interrupts one that is at work."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.is_set():
            due = time.monotonic() + interval.total_seconds()
            try:
                one_pass()
            except Exception:
                log.exception("A scheduled pass failed unexpectedly. The next one will try again.")
            stopped.wait(min(due - time.monotonic(), threading.TIMEOUT_MAX))

    # uvicorn raises SIGTERM again once it has shut down. The default action would end the process
    # before the pass has withdrawn its job and freed its lock.
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    task = Task(repeat)
    try:
        yield
    finally:
        stopped.set()
        task.abandon()
        signal.signal(signal.SIGTERM, before)
