"""The threads of a run. They are started with it, so that they still work while Python exits."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from tensorkeep.errors import TensorkeepError

T = TypeVar("T")
log = logging.getLogger("tensorkeep")


class Worker:
    """Does tasks in turn. They cannot be cancelled."""

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._loop, name=f"tensorkeep-{name}", daemon=True).start()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._tasks.put((task, future))
        return future

    def stop(self) -> None:
        self._tasks.put(None)

    def _loop(self) -> None:
        while (item := self._tasks.get()) is not None:
            settle(*item)
            del item  # The task holds the staging buffer.


def settle(task: Callable[[], T], future: Future[T]) -> None:
    try:
        result = task()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Chore:
    """Runs an action whenever it is woken, and at an interval if it has one."""

    def __init__(
        self, name: str, action: Callable[[], object], seconds: float | None = None
    ) -> None:
        self._name, self._action, self._seconds = name, action, seconds
        self._changed = threading.Condition()
        self._due = self._stopping = False
        self._thread = threading.Thread(target=self._loop, name=f"tensorkeep-{name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._due = True
            self._changed.notify()

    def stop(self) -> None:
        """Waits for the work that it was woken for."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _loop(self) -> None:
        failing = False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._stopping, self._seconds)
                if self._stopping and not self._due:
                    return
                self._due = False
            try:
                self._action()
                failing = False
            except Exception as error:
                if not failing:
                    unforeseen = not isinstance(error, TensorkeepError)
                    message = "The %s failed and will be tried again: %s"
                    log.warning(message, self._name, error, exc_info=unforeseen)
                failing = True
