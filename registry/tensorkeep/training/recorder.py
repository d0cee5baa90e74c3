"""The buffer between `log` and the backend."""

import logging
import threading
import time
from collections import deque

from tensorkeep.backend.interface import RunHandle, Runs
from tensorkeep.metrics.chunks import POINT, Chunk
from tensorkeep.metrics.values import Values
from tensorkeep.records import Checkpoint

log = logging.getLogger("tensorkeep")

_CHUNK_BYTES = 256 * POINT.size


class Recorder:
    """`add` only appends. `flush`, from any thread, writes; what it could not write stays."""

    def __init__(self, runs: Runs, run: RunHandle) -> None:
        self._runs, self._run, self._segment = runs, run, run.segment
        self._logged: deque[tuple[int, float, Values]] = deque()
        self._tails: dict[str, tuple[int, bytearray]] = {}
        self._unwritten: dict[tuple[str, int], bytearray] = {}
        self._lock = threading.RLock()
        self._warned = False

    def add(self, values: Values, step: int) -> None:
        self._logged.append((step, time.time(), values))

    def flush(self, *, retry: bool = False) -> None:
        with self._lock:
            for _ in range(len(self._logged)):
                step, when, values = self._logged.popleft()
                for metric, value in values.items():
                    try:
                        point = POINT.pack(step, float(value), when)
                    except RuntimeError as error:  # The other values must still be written.
                        if not self._warned:
                            log.warning("Values on the GPU are lost from step %s: %s", step, error)
                        self._warned = True
                    else:
                        self._tail(metric).extend(point)
            chunks = [
                Chunk(metric, self._segment, number, bytes(packed))
                for (metric, number), packed in self._unwritten.items()
            ]
            if chunks:
                self._runs.log(self._run, chunks, retry=retry)
            self._unwritten.clear()

    def _tail(self, metric: str) -> bytearray:
        number, packed = self._tails.get(metric) or (-1, None)
        if packed is None or len(packed) >= _CHUNK_BYTES:
            number, packed = self._tails[metric] = number + 1, bytearray()
        self._unwritten[metric, number] = packed
        return packed

    def begin_segment(self, restored: Checkpoint | None) -> None:
        """What is logged from here on replaces what was logged after that checkpoint."""
        with self._lock:
            self.flush(retry=True)
            self._segment, self._tails = self._runs.begin_segment(self._run, restored), {}
