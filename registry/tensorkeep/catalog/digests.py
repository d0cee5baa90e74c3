"""What a listing shows of a run's logged metrics. Once it has ended, that is one value to read."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import series
from tensorkeep.metrics.chunks import POINT, Chunk

_s = series.c
_LOGGED = sa.select(
    _s.run_id, _s.metric, _s.last, _s.lowest, _s.highest, _s.segment_id, _s.last_step
).order_by(_s.run_id, _s.metric)
_HEAD = struct.Struct("<qI")


class Digest(NamedTuple):
    """Stored, it is the step and the number of metrics; their three values; and their names."""

    step: int | None
    last: dict[str, float]
    lowest: dict[str, float]
    highest: dict[str, float]

    def after(self, parts: Iterable[Chunk]) -> "Digest":
        """With later points, of metrics that it has."""
        last, lowest, highest = map(dict, self[1:])
        steps = {}
        for metric, _, _, points, _ in parts:
            for step, value, _ in POINT.iter_unpack(points):
                steps[metric], last[metric] = step, value
                if math.isfinite(value):
                    lowest[metric] = min(lowest.get(metric, value), value)
                    highest[metric] = max(highest.get(metric, value), value)
        return Digest(max(steps.values()), last, lowest, highest)

    def to_bytes(self) -> bytes:
        values = [column.get(name, math.nan) for column in self[1:] for name in self.last]
        head = _HEAD.pack(self.step or 0, len(self.last))
        return head + struct.pack(f"<{len(values)}d", *values) + "\n".join(self.last).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Digest":
        step, count = _HEAD.unpack_from(data)
        values = struct.unpack_from(f"<{3 * count}d", data, _HEAD.size)
        names = data[_HEAD.size + 24 * count :].decode().split("\n")
        last, lowest, highest = (
            dict(zip(names, values[part * count :], strict=False)) for part in range(3)
        )
        if any(map(math.isnan, lowest.values())):
            for name in [name for name, value in lowest.items() if math.isnan(value)]:
                del lowest[name], highest[name]
        return Digest(step if count else None, last, lowest, highest)


def of(tx: Tx, run_ids: Iterable[int]) -> dict[int, Digest]:
    """Work them out from the metrics' own rows."""
    logged: dict[int, list[Any]] = defaultdict(list, {run_id: [] for run_id in run_ids})
    for row in tx.among(_LOGGED, _s.run_id, [*logged]):
        logged[row[0]].append(tuple(row))
    return {
        run_id: Digest(
            # That of the newest segment: an earlier one may have gone further.
            max((row[5:] for row in rows), default=(0, None))[1],
            {row[1]: float(row[2]) for row in rows},
            {row[1]: row[3] for row in rows if row[3] is not None},
            {row[1]: row[4] for row in rows if row[4] is not None},
        )
        for run_id, rows in logged.items()
    }
