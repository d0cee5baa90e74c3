"""Checkpoints and attachments, and the blobs that each refers to."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensorkeep.catalog import marks, messages, scores
from tensorkeep.catalog.database import Tx, batches
from tensorkeep.catalog.runs import within
from tensorkeep.catalog.tables import attempts, checkpoints, refs, runs
from tensorkeep.records import Attachment, Checkpoint, moment
from tensorkeep.refs import Target
from tensorkeep.store.manifest import Manifest


class Row(NamedTuple):
    """A checkpoint, with what retention needs to know of it."""

    checkpoint: Checkpoint
    run_id: int
    has_optimizer: bool
    mirrored: int
    registered: str | None
    confirmed: float | None
    """When MLflow last confirmed `registered`."""
    file: str | None
    """The name of an attachment."""


_c = checkpoints.c
_ORDER = (_c.rank, _c.step, _c.generation)
_IS_CHECKPOINT = _c.file.is_(None)
_ROWS = sa.select(
    *(_c.id, runs.c.project, runs.c.name, _c.step, _c.metrics, _c.size, _c.created, _c.pinned),
    *(_c.slimmed, _c.trashed, _c.parents, _c.optimizer_size, _c.run_id, _c.mirrored),
    *(_c.registered, _c.confirmed, _c.file),
).join_from(checkpoints, runs)
_NEWEST = (
    _ROWS.where(_c.run_id == sa.bindparam("run"), _IS_CHECKPOINT, ~_c.trashed)
    .order_by(*(column.desc() for column in _ORDER))
    .limit(1)
)
_RANKS_PER_ATTEMPT = 1 << 40
_ATTEMPTS_AND_TOP_RANK = sa.select(
    sa.select(sa.func.count()).where(attempts.c.run_id == sa.bindparam("run")).scalar_subquery(),
    sa.select(sa.func.coalesce(sa.func.max(_c.rank), 0))
    .where(_c.run_id == sa.bindparam("run"))
    .scalar_subquery(),
)


def _row(fields: Any) -> Row:
    id_, project, run, step, metrics, size, created, *state = fields
    pinned, slimmed, trashed, parents, optimizer, run_id, *rest = state
    size -= optimizer if slimmed else 0
    flags = pinned, slimmed, trashed
    checkpoint = Checkpoint(
        id_, project, run, step or 0, metrics, size, moment(created), *flags, parents or ()
    )
    return Row(checkpoint, run_id, optimizer is not None and not slimmed, *rest)


def by_ids(tx: Tx, ids: Iterable[str]) -> dict[str, Row]:
    """The rows with these ids, including attachments and those in the trash."""
    return {row.id: _row(row) for row in tx.among(_ROWS, _c.id, ids)}


def by_id(tx: Tx, checkpoint_id: str) -> Row | None:
    return by_ids(tx, [checkpoint_id]).get(checkpoint_id)


def live(tx: Tx, target: Target | None, run_ids: Iterable[int] | None = None) -> list[Row]:
    """The checkpoints outside the trash, oldest first within each run."""
    query = _ROWS.where(within(target), _IS_CHECKPOINT, ~_c.trashed).order_by(_c.run_id, *_ORDER)
    return [_row(row) for row in tx.among(query, _c.run_id, run_ids)]


def children(tx: Tx, checkpoint_id: str) -> list[Checkpoint]:
    """The checkpoints outside the trash that have this one as a parent, in the order of `live`."""
    names_it = sa.type_coerce(_c.parents, sa.Text).contains(f'@id:{checkpoint_id}"')
    query = _ROWS.where(names_it, _IS_CHECKPOINT, ~_c.trashed).order_by(_c.run_id, *_ORDER)
    return [_row(row).checkpoint for row in tx.rows(query)]


def runs_holding_any(tx: Tx, target: Target) -> set[int]:
    """The ids of the runs that have a checkpoint outside the trash."""
    holds = sa.exists().where(_c.run_id == runs.c.id, _IS_CHECKPOINT, ~_c.trashed)
    return set(tx.scalars(sa.select(runs.c.id).where(within(target), holds)))


def steps(tx: Tx, run: Target) -> dict[str, int]:
    """The steps of the run's checkpoints outside the trash, by id."""
    query = sa.select(_c.id, _c.step).join(runs).where(within(run), _IS_CHECKPOINT, ~_c.trashed)
    return {id_: step for id_, step in tx.rows(query)}  # noqa: C416


def newest(tx: Tx, run_id: int, step: int | None = None) -> Checkpoint | None:
    row = tx.first(_NEWEST if step is None else _NEWEST.where(_c.step == step), run=run_id)
    return _row(row).checkpoint if row else None


def attachments(tx: Tx, target: Target | None) -> list[Attachment]:
    query = sa.select(checkpoints, runs.c.project, runs.c.name).join_from(checkpoints, runs)
    query = query.where(within(target), ~_IS_CHECKPOINT, ~_c.trashed)
    return [
        Attachment(r.id, r.project, r.name, r.file, r.step, r.size, moment(r.created), not r.plain)
        for r in tx.rows(query.order_by(_c.generation))
    ]


def origins(tx: Tx, run_id: int) -> dict[str, dict[str, Any]]:
    """Where each imported checkpoint of the run came from, by id, the trash included."""
    query = sa.select(_c.id, _c.origin).where(_c.run_id == run_id, _c.origin.is_not(None))
    return {row.id: row.origin for row in tx.rows(query)}


def all_ids(tx: Tx) -> dict[str, str | None]:
    """Every row's id, with the file name of those that are attachments."""
    return {row.id: row.file for row in tx.rows(sa.select(_c.id, _c.file))}


def backfill_rank(tx: Tx, run_id: int, step: int) -> int | None:
    """The rank that puts an imported step before the later steps that the run already has."""
    later = sa.and_(_c.run_id == run_id, _IS_CHECKPOINT, ~_c.trashed, _c.step > step)
    rank: int | None = tx.scalar(sa.select(sa.func.min(_c.rank)).where(later))
    return rank


def _next_rank(tx: Tx, run_id: int) -> int:
    """The generation, raised so that it follows the run's checkpoints in every registry.

    Each attempt has ranks of its own. Otherwise a run that is resumed in a younger registry would
    save below the checkpoints that were copied there, or that are still to come.
    """
    count, top = tx.first(_ATTEMPTS_AND_TOP_RANK, run=run_id)
    rank: int = max(count - 1, top // _RANKS_PER_ATTEMPT) * _RANKS_PER_ATTEMPT + tx.advance()
    return rank if rank > top else rank + _RANKS_PER_ATTEMPT


def stage(tx: Tx, manifest: Manifest, run_id: int) -> None:
    """Add a manifest whose blobs all have rows. The transaction must go on to `place` it."""
    insert(tx, manifest, run_id, 0, 0, logged=manifest.label.origin is None)
    refer(tx, manifest)


def place(tx: Tx, checkpoint_id: str, run_id: int, rank: int | None = None) -> None:
    rank = rank or _next_rank(tx, run_id)
    update(tx, [checkpoint_id], rank=rank, generation=tx.advance())
    marks.add(tx, [checkpoint_id], f"{marks.SAVED}-{rank}")


def insert(
    tx: Tx, manifest: Manifest, run_id: int, rank: int, generation: int, *, logged: bool
) -> None:
    """`logged` says that its metrics are among the run's points too."""
    step, metrics = manifest.label.step or 0, manifest.label.metrics
    scores.put(tx, run_id, manifest.id, step, metrics, manifest.created, result=not logged)
    optimizer = [blob.size for blob in manifest.blobs if blob.optimizer]
    tx.execute(
        checkpoints.insert().values(
            id=manifest.id,
            run_id=run_id,
            rank=rank,
            generation=generation,
            step=manifest.label.step,
            file=manifest.label.file,
            origin=manifest.label.origin,
            parents=manifest.label.parents or None,
            plain=manifest.label.plain,
            created=manifest.created,
            metrics=manifest.label.metrics,
            size=sum(blob.size for blob in manifest.blobs),
            optimizer_size=sum(optimizer) if optimizer else None,
            pinned=False,
            trashed=False,
            slimmed=False,
            mirrored=0,
        )
    )


def refer(tx: Tx, manifest: Manifest) -> None:
    """Record the blobs that a checkpoint needs, which keeps them from being freed."""
    # A blob that both the weights and the optimizer hold must survive slimming.
    needed = {blob.id for blob in manifest.blobs if not blob.optimizer}
    rows = [
        {"checkpoint_id": manifest.id, "blob_id": blob_id, "optimizer": blob_id not in needed}
        for blob_id in {blob.id for blob in manifest.blobs}
    ]
    tx.bulk(refs.insert(), rows)


def add_results(tx: Tx, row: Row, metrics: Mapping[str, float]) -> None:
    saved = row.checkpoint
    update(tx, [saved.id], metrics=saved.metrics | dict(metrics))
    scores.put(tx, row.run_id, saved.id, saved.step, metrics, tx.now, result=True)
    messages.leave(tx, row.run_id, "recorded", saved.id, step=saved.step, metrics=dict(metrics))


def update(tx: Tx, ids: Iterable[str], **values: Any) -> None:
    for batch in batches(ids):
        tx.execute(checkpoints.update().where(_c.id.in_(batch)).values(**values))


def holding(tx: Tx, blob_ids: Iterable[str]) -> set[str]:
    """The ids of the checkpoints that refer to any of these blobs."""
    query = sa.select(refs.c.checkpoint_id).distinct()
    return {checkpoint_id for (checkpoint_id,) in tx.among(query, refs.c.blob_id, blob_ids)}


def blobs_of(tx: Tx, ids: Iterable[str]) -> set[str]:
    query = sa.select(refs.c.blob_id).distinct()
    return {blob_id for (blob_id,) in tx.among(query, refs.c.checkpoint_id, ids)}
