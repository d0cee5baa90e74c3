"""What a client may use as the base of a delta on the wire.

That is any checkpoint of the same run. One that the pruning after a save has just put in the trash
counts too, since under `Keep(last=1)` the previous one is always there.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import blobs, checkpoints, refs, trash

_c, _subject = checkpoints.c, checkpoints.alias("subject").c
_REMOVED = sa.exists().where(
    trash.c.checkpoint_id == _c.id, trash.c.part == "checkpoint", ~trash.c.routine
)
_RUN = sa.select(_subject.run_id).where(_subject.id == sa.bindparam("of")).scalar_subquery()
_USABLE = sa.and_(_c.run_id == _RUN, _c.file.is_(None), ~_REMOVED)
_IDS: sa.BindParameter[str] = sa.bindparam("ids", expanding=True)
_STEPS = sa.select(_c.id, _c.step).where(_c.id.in_(_IDS), _USABLE)
_SIZES = sa.select(blobs.c.id, blobs.c.size).where(
    blobs.c.id.in_(_IDS),
    sa.exists().where(refs.c.blob_id == blobs.c.id, refs.c.checkpoint_id == _c.id, _USABLE),
)


def steps(tx: Tx, checkpoint_id: str, among: list[str]) -> dict[str, int]:
    """The steps of those of the checkpoints that may be bases for this one, by id."""
    return {row.id: row.step or 0 for row in tx.rows(_STEPS, ids=among, of=checkpoint_id)}


def sizes(tx: Tx, checkpoint_id: str, among: Iterable[str]) -> dict[str, int]:
    """The sizes of those of the blobs that may be bases for this checkpoint's, by id."""
    return {
        r.id: r.size for ids in batches(among) for r in tx.rows(_SIZES, ids=ids, of=checkpoint_id)
    }
