"""The buffer between `log` and the backend."""

import logging
import threading
import time
from collections import Counter, deque

from tensorkeep.backend.interface import RunHandle, Runs
from tensorkeep.metrics.chunks import CHUNK_POINTS, POINT, Chunk
from tensorkeep.metrics.values import Values
from tensorkeep.records import Checkpoint

log = logging.getLogger("tensorkeep")


class Recorder:
    """`add` only appends. `flush`, from any thread, writes; what it could not write stays."""

    def __init__(self, runs: Runs, run: RunHandle) -> None:
        self._runs, self._run, self._segment = runs, run, run.segment
        self._logged: deque[tuple[int, float, Values]] = deque()
        self._counts: Counter[str] = Counter()
        self._unwritten: dict[tuple[str, int], tuple[int, bytearray]] = {}
        """By metric and chunk: the new points, after how many of the chunk's they come."""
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
                        self._append(metric, point)
            chunks = [
                Chunk(metric, self._segment, number, bytes(packed), start)
                for (metric, number), (start, packed) in self._unwritten.items()
            ]
            if chunks:
                self._runs.log(self._run, chunks, retry=retry)
            self._unwritten.clear()

    def _append(self, metric: str, point: bytes) -> None:
        number, start = divmod(self._counts[metric], CHUNK_POINTS)
        self._unwritten.setdefault((metric, number), (start, bytearray()))[1].extend(point)
        self._counts[metric] += 1

    def begin_segment(self, restored: Checkpoint | None) -> None:
        """What is logged from here on replaces what was logged after that checkpoint."""
        with self._lock:
            self.flush(retry=True)
            self._segment = self._runs.begin_segment(self._run, restored)
            self._counts.clear()
