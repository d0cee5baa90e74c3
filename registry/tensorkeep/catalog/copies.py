"""Merging into the catalog what a copy brings. Each function is safe to repeat, and to race.

A copy only adds. It never takes back what was done in this registry, and what it brings from an
outdated source changes nothing.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog import (
    audit,
    checkpoints,
    inventory,
    marks,
    messages,
    points,
    policies,
    run_records,
    runs,
    scores,
    tables,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.runs import RunRow
from tensorkeep.catalog.tables import attempts, evaluations, segments
from tensorkeep.errors import ConflictError, InvalidInputError, NotFoundError
from tensorkeep.metrics.chunks import Chunk
from tensorkeep.portable import (
    PortableAttempt,
    PortableCheckpoint,
    PortableChunk,
    PortableResult,
    PortableRun,
)
from tensorkeep.refs import Target
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import Manifest


def merge_run(tx: Tx, name: Target, copy: PortableRun, source: str, related: bool) -> None:
    """Create the run or bring it up to date. It counts as running until `end_run`."""
    found = runs.named(tx, name)
    known_as = inventory.locate(tx, name, [each.key for each in copy.attempts]).name
    if known_as not in (None, str(name)):
        raise NotFoundError(f"{name} has another name in the target now. Copy it again.")
    run = runs.check_writable(found or runs.create(tx, name, copy.config, copy.created))
    own = inventory.attempts(tx, run.id)
    new = _new_attempts(run, own, copy.attempts, source, related)
    if new:
        _add_attempts(tx, run, new, copy)
        audit.add(tx, "copy", name, f"from {source}")
    for attempt in copy.attempts:
        if attempt.restored_step is not None:
            unset = sa.and_(attempts.c.key == attempt.key, attempts.c.restored_step.is_(None))
            update = attempts.update().where(attempts.c.run_id == run.id, unset)
            tx.execute(update.values(restored_step=attempt.restored_step))
    _merge_segments(tx, run.id, copy, resumed=bool(new))
    run_records.merge(tx, run, copy.annotations, "copied: ")
    # A clock that is ahead must not keep the run from ever being idle.
    runs.update(tx, run.id, updated=max(min(copy.updated, tx.now), run.updated if found else 0))
    if not new and own[-1].key != copy.attempts[-1].key:
        return
    if copy.retention:
        merge_policy(tx, name, copy.policy, copy.policy_set)
    if new or _follows(tx, run, copy):
        if not new and run.status == "lost":
            messages.started(tx, run.id)
        runs.follow(tx, run.id)


def _new_attempts(
    run: RunRow,
    own: list[PortableAttempt],
    theirs: list[PortableAttempt],
    source: str,
    related: bool,
) -> list[PortableAttempt]:
    """Those to add. Raises ConflictError unless one side's attempts continue the other's."""
    if not own:
        return theirs
    own_keys, their_keys = [each.key for each in own], [each.key for each in theirs]
    if own_keys[-1] in their_keys:
        return theirs[their_keys.index(own_keys[-1]) + 1 :]
    if their_keys[-1] in own_keys:
        return []
    if not set(own_keys).isdisjoint(their_keys):
        raise ConflictError(
            f"{run.target} was resumed both in {source} and in the target, each without the "
            "other's attempt, so it was not copied. Copy it to a registry that does not have it, "
            "or export its checkpoints and import them under another name."
        )
    # One side was rebuilt. What it has done since follows all that the other side has.
    if related and own[0].is_placeholder:
        return [] if own[1:] else theirs
    if related and theirs[0].is_placeholder:
        return theirs[1:]
    raise ConflictError(
        f"The target has a run {run.target} that is unrelated to the one in {source}, so nothing "
        "of it was copied. Rename one of the two, or copy it to another registry."
    )


def _add_attempts(tx: Tx, run: RunRow, new: list[PortableAttempt], copy: PortableRun) -> None:
    if run.status == "running" and run.owner:
        raise ConflictError(
            f"{run.target} is training in the target, and the copy would take it over with a "
            "later attempt. Stop that training first."
        )
    if new[0] is copy.attempts[0]:  # It may have a placeholder, which these replace.
        tx.execute(attempts.delete().where(attempts.c.run_id == run.id))
        runs.update(tx, run.id, created=copy.created)
    for attempt in new:
        # The token is a new one, which nobody knows: it is the right to write to the run.
        tx.execute(attempts.insert().values(**vars(attempt), run_id=run.id, token=new_id()))
        messages.started(tx, run.id, at=attempt.started)
    runs.update(tx, run.id, config=copy.config, signature=copy.signature)


def _merge_segments(tx: Tx, run_id: int, copy: PortableRun, *, resumed: bool) -> None:
    """Segments are only appended, since their ids are their order."""
    ids, keys = inventory.segment_ids(tx, run_id), [segment.key for segment in copy.segments]
    last = max(ids, key=ids.__getitem__, default=None)
    first = keys.index(last) + 1 if last in keys else 0 if resumed or not ids else len(keys)
    for place, segment in enumerate(copy.segments):
        if segment.key not in ids and place >= first:
            changed = tx.execute(segments.insert().values(**asdict(segment), run_id=run_id))
        elif segment.key in ids and segment.rewound_to is not None:
            unset = segments.c.id == ids[segment.key], segments.c.rewound_to.is_(None)
            update = segments.update().where(*unset).values(rewound_to=segment.rewound_to)
            changed = tx.execute(update)
        else:
            continue
        if changed and segment.rewound_to is not None:
            points.tangle(tx, run_id)


def _follows(tx: Tx, run: RunRow, copy: PortableRun) -> bool:
    """Whether the run's status is that of a copy which has not seen the end of this attempt."""
    stored = tx.scalar(sa.select(tables.runs.c.status).where(tables.runs.c.id == run.id))
    return not run.owner and (stored == "running" or stored == "lost" != copy.status)


def end_run(tx: Tx, run: RunRow, copy: PortableRun) -> None:
    """Give the run the status that it ended with in the source."""
    same_attempt = inventory.attempts(tx, run.id)[-1].key == copy.attempts[-1].key
    if same_attempt and copy.status != "running" and _follows(tx, run, copy):
        runs.update(tx, run.id, status=copy.status)
        messages.leave(tx, run.id, "ended", status=copy.status, at=run.updated)


def merge_policy(
    tx: Tx, target: Target, rules: dict[str, Any] | None, set_there: float | None = None
) -> None:
    """Store the policy, unless someone has set or cleared the target's here since `set_there`."""
    if (set_here := policies.last_set(tx, target)) is None or set_here < (set_there or 0):
        policies.put(tx, target, rules, copied=True)


def merge_chunks(tx: Tx, run: RunRow, chunks: Sequence[PortableChunk]) -> None:
    ids = inventory.segment_ids(tx, run.id)
    if any(chunk.name.segment not in ids for chunk in chunks):
        raise InvalidInputError(f"A chunk names a segment that is not one of {run.target}.")
    named = [Chunk(c.name.metric, ids[c.name.segment], c.name.number, c.points) for c in chunks]
    points.store(tx, run.id, named)
    tx.messaged.add(run.id)


def add_checkpoint(tx: Tx, run: RunRow, copy: PortableCheckpoint, manifest: Manifest) -> None:
    """Commit a manifest whose blobs have rows: all of them, but for the optimizer's if slimmed."""
    if copy.attempt and all(each.key != copy.attempt for each in inventory.attempts(tx, run.id)):
        raise NotFoundError(f"{run.target} is another run in the target now. Copy it again.")
    slimmed = copy.slimmed and any(blob.optimizer for blob in manifest.blobs)
    logged = manifest.label.origin is None and bool(points.segment_ids(tx, run.id))
    checkpoints.insert(tx, manifest, run.id, copy.rank, tx.advance(), logged=logged)
    for result in copy.results:
        latest = {name: x for name, x in copy.metrics.items() if name in result.metrics}
        scores.put(tx, run.id, copy.id, manifest.label.step or 0, latest, result.time, result=True)
    checkpoints.refer(tx, replace(manifest, blobs=manifest.held(slimmed)))
    checkpoints.update(tx, [copy.id], metrics=copy.metrics, slimmed=slimmed)
    marks.add(tx, [copy.id], f"{marks.SAVED}-{copy.rank}")
    marks.owe_manifest(tx, copy.id, manifest.to_bytes())
    if slimmed:
        marks.add(tx, [copy.id], marks.SHED)
    rows = [vars(r) | {"checkpoint_id": copy.id, "copied": r.metrics} for r in copy.results]
    tx.many(evaluations.insert(), rows)
    _merge_pin(tx, checkpoints.by_ids(tx, [copy.id])[copy.id], copy)
    if manifest.label.file is None:
        messages.leave(tx, run.id, "checkpoint", copy.id)


def merge_checkpoint(tx: Tx, run: RunRow, copy: PortableCheckpoint) -> None:
    """Add the pin and the results that a checkpoint has been given since it was copied."""
    row = checkpoints.by_id(tx, copy.id)
    if row is None or row.run_id != run.id or row.checkpoint.trashed:
        return
    _merge_pin(tx, row, copy)
    news = {name: copy.metrics.get(name) for r in copy.results for name in _merge(tx, copy.id, r)}
    if metrics := {name: value for name, value in news.items() if value is not None}:
        checkpoints.add_results(tx, row, metrics)


def _merge_pin(tx: Tx, row: checkpoints.Row, copy: PortableCheckpoint) -> None:
    if copy.pinned and not row.checkpoint.pinned and not marks.has(tx, copy.id, marks.UNPINNED):
        checkpoints.update(tx, [copy.id], pinned=True)
        marks.add(tx, [copy.id], marks.PINNED)
        audit.add_all(tx, "pin", [(row.checkpoint, "copied")])


def _merge(tx: Tx, checkpoint_id: str, result: PortableResult) -> set[str]:
    """Merge one evaluation. Returns the metrics that it now has the last word on."""
    theirs = evaluations.c.checkpoint_id == checkpoint_id
    stored = {row.name: row for row in tx.rows(sa.select(evaluations).where(theirs))}
    own, values = stored.pop(result.name, None), vars(result) | {"copied": result.metrics}
    taken = result.metrics
    if own and result.time > own.time:
        # An evaluation has one time for all its metrics, so take only those that have changed.
        last = own.copied or {}
        taken = {name: x for name, x in taken.items() if repr(x) != repr(last.get(name))}
        values |= {"metrics": own.metrics | taken, "details": own.details | result.details}
    elif own:
        taken = {name: x for name, x in taken.items() if name not in own.metrics}
        if not taken:
            return set()
        values = own._asdict() | {"metrics": own.metrics | taken}
        values["copied"] = (own.copied or {}) | taken
    tx.execute(evaluations.delete().where(theirs, evaluations.c.name == result.name))
    tx.execute(evaluations.insert().values(values | {"checkpoint_id": checkpoint_id}))
    tx.advance()  # So that no older backup prunes without these results.
    later = {name for row in stored.values() if row.time > result.time for name in row.metrics}
    return taken.keys() - later
