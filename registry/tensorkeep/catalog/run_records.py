"""A run's name, tags and note. Each change also leaves a record in the store, for `rebuild`."""

import math
from collections.abc import Sequence

import sqlalchemy as sa

from tensorkeep.annotations import NOTE, Annotations, Changes
from tensorkeep.catalog import audit, blobs, holds, marks, messages, policies, runs, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.errors import ConflictError
from tensorkeep.refs import Target
from tensorkeep.store.run_record import RunRecord

_r = tables.runs.c


def publish(tx: Tx, run_id: int) -> None:
    """Have the store told how the run stands now, in place of what it was told before."""
    row = tx.first(sa.select(tables.runs).where(_r.id == run_id))
    c = tables.checkpoints.c
    ids = tx.scalars(sa.select(c.id).where(c.run_id == run_id)) if row.former else []
    state = row.former or [], ids, row.annotations or {}, row.removed_in
    replaced = [mark.name for mark in marks.take(tx, [row.key]) if mark.generation < tx.advance()]
    blobs.condemn(tx, replaced)
    marks.add_record(tx, row.key, RunRecord(row.project, row.name, *state).to_bytes())
    runs.update(tx, run_id, recorded_in=tx.advance())


def recorded_in(tx: Tx, run_id: int) -> int:
    return tx.scalar(sa.select(_r.recorded_in).where(_r.id == run_id)) or 0


def recorded(tx: Tx) -> Sequence[tuple[int, str]]:
    """The id and the key of each run that has a record."""
    return tx.rows(sa.select(_r.id, _r.key).where(_r.recorded_in.is_not(None)))


def annotations(tx: Tx, run_id: int) -> Annotations:
    return tx.scalar(sa.select(_r.annotations).where(_r.id == run_id)) or {}


def annotate(tx: Tx, run: RunRow, changes: Changes) -> None:
    own, new = annotations(tx, run.id), {}
    for name, text in changes.items():
        before, time = own.get(name, (None, 0.0))
        if text != before:
            # Later than what it replaces, even if that was dated by a clock that is ahead.
            new[name] = text, max(tx.now, math.nextafter(time, math.inf))
    merge(tx, run, new)


def merge(tx: Tx, run: RunRow, theirs: Annotations, how: str = "") -> None:
    """Take over those that are newer than the run's own. `how` starts the audit log's reason."""
    own = annotations(tx, run.id) if theirs else {}
    new = {name: each for name, each in theirs.items() if name not in own or each[1] > own[name][1]}
    if not new:
        return
    runs.update(tx, run.id, annotations=own | new)
    publish(tx, run.id)
    said = (
        f"{'note' if name == NOTE else name}{' removed' if text is None else f'={text[:200]!r}'}"
        for name, (text, _) in new.items()
    )
    audit.add(tx, "annotate", run.target, how + ", ".join(said))
    messages.leave(tx, run.id, "described")


def check_no_import(tx: Tx, run: RunRow) -> None:
    if holds.live(tx, "lock", f"import {run.target}"):
        raise ConflictError(f"An import or an average into {run.target} is running. Wait for it.")


def rename(tx: Tx, run: RunRow, new: Target) -> None:
    if new == run.target:
        return
    if other := runs.named(tx, new):
        runs.check_writable(other)
        raise ConflictError(f"There is a run {new} already. Choose another name.")
    check_no_import(tx, run)
    if new.project != run.project and run.status == "running":
        raise ConflictError(
            f"{run.target} is running, and its job may have no right to write to {new.project}. "
            "Move it when it has ended; until then it can get another name within its project."
        )
    audit.add(tx, "rename", run.target, f"to {new}")
    former = tx.scalar(sa.select(_r.former).where(_r.id == run.id)) or []
    runs.update(tx, run.id, former=[*dict.fromkeys([*former, str(run.target)])])
    set_name(tx, run, new)
    publish(tx, run.id)


def set_name(tx: Tx, run: RunRow, new: Target) -> None:
    policies.move(tx, run.target, new)
    # Another project's policy may now apply, so its removals get the full time in the trash.
    settled = run.pruned_under if new.project == run.project else None
    runs.update(tx, run.id, project=new.project, name=new.run, pruned_under=settled)
    messages.leave(tx, run.id, "described")
