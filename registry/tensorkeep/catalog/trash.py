"""The trash: checkpoints and optimizer states on their way out."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import audit, blobs, checkpoints, marks, messages, runs, scores, tables
from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.tables import evaluations, refs, trash
from tensorkeep.records import Trashed, moment
from tensorkeep.refs import Target
from tensorkeep.settings import CLOCK_SKEW_SECONDS, TRASH_SECONDS
from tensorkeep.store import layout

Part = Literal["checkpoint", "optimizer"]


class TrashRow(NamedTuple):
    """One entry of the trash. `routine` ones came from the pruning after a save, and go sooner."""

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
    saved = [(row.checkpoint, why) for row, why in removed if row.file is None]
    audit.add_all(tx, "remove" if whole else "slim", saved)
    files = [(row.checkpoint, f"{row.file!r}: {why}") for row, why in removed if row.file]
    audit.add_all(tx, "remove attachment", files)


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
) -> list[TrashRow]:
    """The trash in the order of removal. With `of`, only those checkpoints', in no sure order."""
    joined = trash.join(tables.checkpoints).join(tables.runs)
    query = sa.select(trash).select_from(joined).where(runs.within(target))
    if expired:
        query = query.where(trash.c.expires <= tx.now)
    order = (trash.c.generation, tables.checkpoints.c.rank, tables.checkpoints.c.step)
    found = list(tx.among(query.order_by(*order), trash.c.checkpoint_id, of))
    rows = checkpoints.by_ids(tx, {each.checkpoint_id for each in found})
    return [_entry(rows[each.checkpoint_id], each) for each in found]


def _entry(row: checkpoints.Row, r: Any) -> TrashRow:
    times = moment(r.removed), moment(r.expires)
    return TrashRow(row, Trashed(row.checkpoint, r.part, *times, r.reason, row.file), r.routine)


def redate(tx: Tx) -> None:
    """Restart the time in the trash of entries that expired early because a clock was behind.

    Such a removal is dated before a checkpoint that, by the generations, was saved earlier.
    """
    expired = trash.c.expires <= tx.now
    removals = tx.rows(sa.select(trash.c.generation, trash.c.removed).where(expired).distinct())
    if not removals:
        return
    c, earliest = tables.checkpoints.c, min(removed for _, removed in removals)
    since = c.created.between(earliest + CLOCK_SKEW_SECONDS, tx.now)
    before = c.generation < max(generation for generation, _ in removals)
    saved = tx.rows(sa.select(c.generation, c.created).where(since, before))
    for generation, removed in removals:
        if any(g < generation and created > removed + CLOCK_SKEW_SECONDS for g, created in saved):
            theirs = trash.update().where(expired, trash.c.generation == generation)
            tx.execute(theirs.values(removed=tx.now, expires=tx.now + TRASH_SECONDS))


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


def bring_back(tx: Tx, ids: Collection[str]) -> None:
    """Undo only the removal of these, as a whole."""
    for batch in batches(ids):
        theirs = trash.c.checkpoint_id.in_(batch), trash.c.part == "checkpoint"
        tx.execute(trash.delete().where(*theirs))
    checkpoints.update(tx, ids, trashed=False)
    marks.add(tx, ids, marks.RETURNED)


def release(tx: Tx, ids: Collection[str], part: Part) -> set[str]:
    """Drop the references of that part of these checkpoints. Returns the blobs that it held."""
    released = set()
    for batch in batches(ids):
        theirs = (
            refs.c.checkpoint_id.in_(batch),
            sa.true() if part == "checkpoint" else refs.c.optimizer,
        )
        released.update(tx.scalars(sa.select(refs.c.blob_id).where(*theirs)))
        tx.execute(refs.delete().where(*theirs))
    return released


def shed(tx: Tx, ids: Collection[str]) -> set[str]:
    """Drop these checkpoints' optimizer states for good. Returns the blobs that they held."""
    for batch in batches(ids):
        part = sa.and_(trash.c.checkpoint_id.in_(batch), trash.c.part == "optimizer")
        tx.execute(trash.delete().where(part))
    marks.add(tx, ids, marks.SHED)
    return release(tx, ids, "optimizer")


def free(tx: Tx, ids: Collection[str]) -> set[str]:
    """Drop whole checkpoints for good. Returns the blobs that they held."""
    released = release(tx, ids, "checkpoint")
    messages.checkpoints_freed(tx, ids)
    for batch in batches(ids):
        for table in (trash, evaluations):
            tx.execute(table.delete().where(table.c.checkpoint_id.in_(batch)))
        tx.execute(tables.checkpoints.delete().where(tables.checkpoints.c.id.in_(batch)))
    scores.release(tx, ids)
    blobs.condemn(tx, [*map(layout.manifest, ids), *marks.bury(tx, ids)])
    return released
