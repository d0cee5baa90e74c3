"""Work spread over threads that exist only while it lasts.

A pool would not survive a DataLoader's fork, and takes no work while the interpreter exits,
which is just when a last save has to finish.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tensorkeep.signals import Until, postponed
from tensorkeep.tasks import check_abandoned, failing_with, moving_bytes

T = TypeVar("T")


@postponed(Until.END)
@moving_bytes()
def share(work: Callable[[Iterator[T]], None], items: Iterable[T], threads: int) -> None:
    """Call `work` on several threads, each drawing from `items`. The first failure is raised."""
    queue = deque(items)
    failures: list[BaseException] = []

    def draw() -> Iterator[T]:
        while True:
            check_abandoned()
            try:
                item = queue.popleft()
            except IndexError:
                return
            yield item

    def run() -> None:
        try:
            with failing_with(failures):
                work(draw())
        except BaseException as error:
            failures.append(error)

    started = []
    for _ in range(min(threads, len(queue)) - 1):
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=[run], name="tensorkeep-io", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # No new threads at exit; this one does the work alone.
            break
        started.append(thread)
    run()
    for thread in started:
        thread.join()
    if failures:
        raise failures[0]
