"""Sending this process's last messages to MLflow when it drops a `Registry`, or exits.

Messages normally go in the background, which may not get to those of a change made just before.
"""

import _thread
import atexit
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable

from tensorkeep.tasks import aside

Send = Callable[[Collection[int]], None]


class ExitFlush:
    """The runs of one registry that this process has left messages for, by any `Registry`."""

    def __init__(self) -> None:
        self._runs: dict[int, Send] = {}
        """Each `Send` is a bound method, which keeps its mirror and that one's worker alive."""
        self._sending = threading.Lock()
        self._started = False

    def add(self, run_ids: Iterable[int], send: Send) -> None:
        self._runs.update(dict.fromkeys(run_ids, send))

    def drop(self, run_id: int) -> None:
        self._runs.pop(run_id, None)

    def start(self) -> None:
        """Flush on another thread. The garbage collector calls this, so it takes no lock."""
        if self._runs and not self._started:
            self._started = True
            # `threading.Thread.start` takes locks that the interrupted code may hold.
            _thread.start_new_thread(self.finish, ())

    def finish(self) -> None:
        """Flush, after waiting for any flush that is under way."""
        with self._sending:
            self._started = False
            batches: dict[Send, list[int]] = {}
            for run_id in list(self._runs):
                if send := self._runs.pop(run_id, None):
                    batches.setdefault(send, []).append(run_id)
            for send, run_ids in batches.items():
                send(run_ids)


_by_registry: dict[str, ExitFlush] = {}


def of(registry: str) -> ExitFlush:
    """The one `ExitFlush` of the registry at that URL."""
    if not _by_registry and (children := sys.modules.get("multiprocessing.util")):
        # A child of multiprocessing ends without running what `atexit` holds.
        children.Finalize(None, _finish_all, exitpriority=-1)
    return _by_registry.setdefault(registry, ExitFlush())


def start(registry: str) -> None:
    """Flush in the background, if this process has left messages in that registry."""
    if flush := _by_registry.get(registry):
        flush.start()


@atexit.register
def _finish_all() -> None:
    for flush in list(_by_registry.values()):
        aside(flush.finish)


os.register_at_fork(after_in_child=_by_registry.clear)
