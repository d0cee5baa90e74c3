"""The trash: checkpoints and optimizer states on their way out."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import audit, blobs, checkpoints, marks, messages, runs, tables
from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import evaluations, refs, trash
from tensorkeep.records import Trashed, moment
from tensorkeep.refs import Target
from tensorkeep.settings import TRASH_SECONDS
from tensorkeep.store import layout

Part = Literal["checkpoint", "optimizer"]


class Entry(NamedTuple):
    row: checkpoints.Row
    item: Trashed
    routine: bool


def put(
    tx: Tx, part: Part, removed: Sequence[tuple[checkpoints.Row, str]], *, routine: bool = False
) -> None:
    """Move checkpoints, or their optimizer states, to the trash, each with its reason."""
    ids = [row.checkpoint.id for row, _ in removed]
    if not ids:
        return
    insert(tx, part, [(row.checkpoint.id, reason) for row, reason in removed], routine=routine)
    whole = part == "checkpoint"
    marks.add(tx, ids, marks.TRASHED if whole else marks.SLIMMED)
    audit.add_all(tx, "remove" if whole else "slim", [(r.checkpoint, why) for r, why in removed])


def insert(tx: Tx, part: Part, reasons: Sequence[tuple[str, str]], *, routine: bool) -> None:
    times = {"generation": tx.advance(), "removed": tx.now, "expires": tx.now + TRASH_SECONDS}
    rows = [
        {"checkpoint_id": each, "part": part, "routine": routine, "reason": reason, **times}
        for each, reason in reasons
    ]
    tx.many(trash.insert(), rows)
    flag = "trashed" if part == "checkpoint" else "slimmed"
    checkpoints.update(tx, [each for each, _ in reasons], **{flag: True})


def entries(
    tx: Tx, target: Target | None, *, expired: bool = False, of: Collection[str] | None = None
) -> list[Entry]:
    """In the order of their removal, unless they are those `of` certain checkpoints."""
    joined = trash.join(tables.checkpoints).join(tables.runs)
    query = sa.select(trash).select_from(joined).where(runs.within(target))
    if expired:
        query = query.where(trash.c.expires <= tx.now)
    order = (trash.c.generation, tables.checkpoints.c.rank, tables.checkpoints.c.step)
    queries = (
        [query] if of is None else [query.where(trash.c.checkpoint_id.in_(b)) for b in batches(of)]
    )
    found = [row for each in queries for row in tx.rows(each.order_by(*order))]
    rows = checkpoints.by_ids(tx, {each.checkpoint_id for each in found})
    return [
        Entry(
            row := rows[each.checkpoint_id],
            Trashed(
                row.checkpoint, each.part, moment(each.removed), moment(each.expires), each.reason
            ),
            each.routine,
        )
        for each in found
    ]


def take_back(tx: Tx, row: checkpoints.Row, reason: str) -> None:
    """Undelete all that the trash holds of a checkpoint."""
    ids = [row.checkpoint.id]
    theirs = trash.c.checkpoint_id == row.checkpoint.id
    if "optimizer" in tx.scalars(sa.select(trash.c.part).where(theirs)):
        checkpoints.update(tx, ids, slimmed=False)
    tx.execute(trash.delete().where(theirs))
    checkpoints.update(tx, ids, trashed=False)
    marks.add(tx, ids, marks.UNDELETED)
    audit.add_all(tx, "undelete", [(row.checkpoint, reason)])
    # If the policy removes it again, that removal gets the full time in the trash.
    runs.update(tx, row.run_id, pruned_under=None)


def shed(tx: Tx, ids: Collection[str]) -> set[str]:
    """Let go of these checkpoints' optimizer states. Returns the blobs that lost a reference."""
    released = set()
    for batch in batches(ids):
        theirs = sa.and_(refs.c.checkpoint_id.in_(batch), refs.c.optimizer)
        released.update(tx.scalars(sa.select(refs.c.blob_id).where(theirs)))
        tx.execute(refs.delete().where(theirs))
        part = sa.and_(trash.c.checkpoint_id.in_(batch), trash.c.part == "optimizer")
        tx.execute(trash.delete().where(part))
    marks.add(tx, ids, marks.SHED)
    return released


def free(tx: Tx, ids: Collection[str]) -> set[str]:
    """Let go of whole checkpoints. Returns the blobs that lost a reference."""
    released = checkpoints.blobs_of(tx, ids)
    messages.checkpoints_freed(tx, ids)
    for batch in batches(ids):
        for table in (refs, trash, evaluations):
            tx.execute(table.delete().where(table.c.checkpoint_id.in_(batch)))
        tx.execute(tables.checkpoints.delete().where(tables.checkpoints.c.id.in_(batch)))
    old_marks = [mark.name for mark in marks.take(tx, ids)]
    marks.add(tx, ids, marks.FREED)
    blobs.condemn(tx, [*map(layout.manifest, ids), *old_marks])
    return released
