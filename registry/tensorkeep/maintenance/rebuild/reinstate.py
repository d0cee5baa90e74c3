"""The one transaction of a rebuild, which replaces the rows with what a scan of the store found."""

from collections.abc import Collection
from dataclasses import replace

from tensorkeep.catalog import (
    blobs,
    checkpoints,
    finished_runs,
    holds,
    jobs,
    marks,
    messages,
    outbox,
    recovery,
    run_trash,
    runs,
    trash,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError
from tensorkeep.maintenance.rebuild.recorded_runs import RecordedRuns
from tensorkeep.maintenance.rebuild.scan import Findings, History
from tensorkeep.refs import Target
from tensorkeep.store import layout
from tensorkeep.store.manifest import Manifest


def changed_meanwhile() -> ConflictError:
    return ConflictError("The registry changed during the rebuild. Run it again.")


def reinstate(tx: Tx, found: Findings, *, own: bool, mirrored: bool) -> list[str]:
    """Returns the problems. `own` says that this catalog belonged to the store before."""
    before = checkpoints.by_ids(tx, checkpoints.all_ids(tx))
    vanished = before.keys() - {manifest.id for manifest in found.manifests}
    problems = found.problems + [
        f"{before[each].checkpoint} is in the catalog, but the store has no trace of it"
        for each in sorted(vanished - found.histories.keys())
    ]
    _replace_blobs(tx, found, vanished, own)
    recorded = RecordedRuns(tx, found)
    recorded.rename({each: row for each, row in before.items() if each not in vanished})
    for manifest in found.manifests:
        if manifest.id not in before:
            _insert(tx, manifest, recorded.home_of(manifest), found.histories[manifest.id])
    recorded.finish()
    run_trash.restart(tx)
    present, removals = {blob.id for blob in found.chosen}, run_trash.removals(tx)
    for manifest in found.manifests:
        history = found.histories[manifest.id]
        if mirrored and manifest.label.file is None:
            outbox.mark_mirrored(tx, manifest.id)
        needed = history.needs(manifest)
        held = [blob for blob in needed if blob.id in present]
        if len(held) < len(needed):
            name = f"{recorded.home_of(manifest)}@{manifest.label.step}"
            problems.append(f"{name} lacks tensors; `tensorkeep verify` names them")
        checkpoints.refer(tx, replace(manifest, blobs=held))
        _set_state(tx, manifest.id, history, removals.get(manifest.id))
    marks.note_freed(tx, (each for each, history in found.histories.items() if history.freed))
    blobs.condemn(tx, found.leftovers)
    return problems


def _replace_blobs(tx: Tx, found: Findings, vanished: Collection[str], own: bool) -> None:
    used = {blob.pack for blob in found.chosen}
    if own and not jobs.dead(tx).isdisjoint(map(layout.job_of, used)):
        raise changed_meanwhile()
    committed = found.histories.keys() | set(map(layout.job_of, used))
    stopped = [job.id for job in holds.find(tx, "job") if job.id not in committed]
    known = {pack.name for pack in blobs.pack_use(tx)}
    flagged = blobs.find(tx, blobs.damaged(tx))
    recovery.clear(tx, vanished, own=own)
    # An unreadable manifest or pack may need any file. Unused files are then left unknown to the
    # catalog, so that nothing deletes them.
    if not found.problems:
        used |= found.ours | (known & found.packs.keys())
        jobs.bury(tx, stopped if own else [])
    blobs.add_packs(tx, [found.packs[name] for name in used], verified=0)
    blobs.add(tx, found.chosen)
    for blob in flagged.values():
        blobs.set_damaged(tx, blob, True)


def _insert(tx: Tx, manifest: Manifest, target: Target, history: History) -> None:
    label = manifest.label
    run_id = finished_runs.find_or_create(tx, target, label.config, manifest.created)
    # A backup's time of the last write would make a busy run look idle.
    runs.update(tx, run_id, updated=tx.now)
    if label.file is None:
        runs.update(tx, run_id, config=label.config, signature=label.signature)
        runs.doubt_status(tx, run_id)
        messages.leave(tx, run_id, "checkpoint", manifest.id)
    checkpoints.insert(tx, manifest, run_id, history.rank or 0, history.generation, logged=False)


def _set_state(tx: Tx, checkpoint_id: str, history: History, run_removed_in: int | None) -> None:
    checkpoints.update(
        tx, [checkpoint_id], pinned=history.pinned, trashed=False, slimmed=history.shed
    )
    marks.insert(tx, history.marks, written=True)
    reason = [(checkpoint_id, "in the trash before the rebuild")]
    if history.slimmed and not history.shed:
        trash.insert(tx, "optimizer", reason, routine=False)
    if run_removed_in and (not history.trashed or history.trashed_in >= run_removed_in):
        trash.insert(tx, "checkpoint", [(checkpoint_id, run_trash.WITH_RUN)], routine=False)
    elif history.trashed:
        trash.insert(tx, "checkpoint", reason, routine=False)
