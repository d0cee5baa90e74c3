"""The latest points of a run with many metrics: a row for each flush, until they join their chunks.

Adding a point to each of 1,000 chunks would rewrite thousands of pages.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import sqlalchemy as sa
import zstandard

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import journal
from tensorkeep.metrics.chunks import POINT, Chunk

_j = journal.c
_COUNT = struct.Struct("<I")


class Flush(NamedTuple):
    """`packed` is compressed. It holds the number of chunks; their numbers, their starts and the
    ends of their points, each as a row of uint32; the points; and the metrics, one on each line.
    """

    id: int
    segment_id: int
    sent: bool
    packed: bytes

    def chunks(self, metric: str | None = None) -> Iterator[Chunk]:
        data = zstandard.decompress(self.packed)
        (count,) = _COUNT.unpack_from(data)
        table = struct.unpack_from(f"<{3 * count}I", data, _COUNT.size)
        numbers, starts, ends = table[:count], table[count:-count], (0, *table[-count:])
        rest = data[_COUNT.size * (1 + 3 * count) :]
        for at, name in enumerate(rest[ends[-1] :].decode().split("\n")):
            if metric is None or name == metric:
                points = rest[ends[at] : ends[at + 1]]
                yield Chunk(name, self.segment_id, numbers[at], points, starts[at])


def append(tx: Tx, run_id: int, parts: Sequence[Chunk]) -> None:
    """The parts are of one segment."""
    names, (segment, *_), numbers, points, starts = zip(*parts, strict=True)
    table = len(parts), *numbers, *starts, *accumulate(map(len, points))
    data = struct.pack(f"<{len(table)}I", *table), *points, "\n".join(names).encode()
    row = {"run_id": run_id, "segment_id": segment, "points": sum(map(len, points)) // POINT.size}
    tx.execute(
        journal.insert().values(**row, sent=False, packed=zstandard.compress(b"".join(data)))
    )


def size(tx: Tx, run_id: int) -> tuple[int, int]:
    """Its flushes and their points."""
    query = sa.select(sa.func.count(), sa.func.sum(_j.points)).where(_j.run_id == run_id)
    flushes, points = tx.first(query)
    return flushes, int(points or 0)


def flushes(tx: Tx, run_id: int, *which: sa.ColumnElement[bool]) -> list[Flush]:
    query = sa.select(*(_j[name] for name in Flush._fields)).where(_j.run_id == run_id, *which)
    return [Flush(*row) for row in tx.rows(query.order_by(_j.id))]


def parts(tx: Tx, run_id: int, metric: str | None = None) -> list[Chunk]:
    """In the order of logging."""
    return [part for flush in flushes(tx, run_id) for part in flush.chunks(metric)]


def clear(tx: Tx, run_id: int) -> None:
    tx.execute(journal.delete().where(_j.run_id == run_id))


def note_sent(tx: Tx, flush_id: int) -> bool:
    """False if it has joined its chunks meanwhile."""
    return tx.execute(journal.update().where(_j.id == flush_id).values(sent=True)) > 0
