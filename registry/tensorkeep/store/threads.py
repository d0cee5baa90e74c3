"""Work spread over threads that exist only while it lasts.

A pool would not survive a DataLoader's fork, and takes no work while the interpreter exits,
which is just when a last save has to finish.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def share(work: Callable[[Iterator[T]], None], items: Iterable[T], threads: int) -> None:
    """Call `work` on several threads, each drawing from `items`. The first failure is raised."""
    queue = deque(items)
    failures: list[BaseException] = []

    def draw() -> Iterator[T]:
        while not failures:
            try:
                item = queue.popleft()
            except IndexError:
                return
            yield item

    def run() -> None:
        try:
            work(draw())
        except BaseException as error:
            failures.append(error)

    started = []
    for _ in range(min(threads, len(queue)) - 1):
        thread = threading.Thread(target=run, name="tensorkeep-io", daemon=True)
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
