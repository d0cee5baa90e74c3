"""The buffer between `log` and the catalog."""

import threading
import time
from collections import deque

from tensorkeep.catalog import points
from tensorkeep.catalog.database import Database
from tensorkeep.metrics.values import Values
from tensorkeep.records import Checkpoint

_CHUNK_BYTES = 256 * points.POINT.size


class Recorder:
    """`add` only appends. `flush`, from any thread, writes; what it could not write stays."""

    def __init__(self, database: Database, run_id: int, segment: int) -> None:
        self._database = database
        self._run_id = run_id
        self._segment = segment
        self._logged: deque[tuple[int, float, Values]] = deque()
        self._tails: dict[str, tuple[int, bytearray]] = {}
        self._unwritten: dict[tuple[str, int], bytearray] = {}
        self._lock = threading.RLock()

    def add(self, values: Values, step: int) -> None:
        self._logged.append((step, time.time(), values))

    def flush(self) -> bool:
        """True if there was anything to write."""
        with self._lock:
            for _ in range(len(self._logged)):
                step, when, values = self._logged.popleft()
                for metric, value in values.items():
                    self._tail(metric).extend(points.POINT.pack(step, float(value), when))
            if not self._unwritten:
                return False
            chunks = [
                points.Chunk(metric, self._segment, number, bytes(packed))
                for (metric, number), packed in self._unwritten.items()
            ]
            with self._database.write() as tx:
                points.write(tx, self._run_id, chunks)
            self._unwritten.clear()
            return True

    def _tail(self, metric: str) -> bytearray:
        number, packed = self._tails.get(metric) or (-1, None)
        if packed is None or len(packed) >= _CHUNK_BYTES:
            number, packed = self._tails[metric] = number + 1, bytearray()
        self._unwritten[metric, number] = packed
        return packed

    def restored(self, checkpoint: Checkpoint) -> None:
        """What is logged from here on replaces what was logged after that checkpoint."""
        with self._lock:
            self.flush()
            with self._database.write() as tx:
                segment = points.begin_segment(tx, self._run_id, checkpoint)
            self._segment, self._tails = segment.id, {}
