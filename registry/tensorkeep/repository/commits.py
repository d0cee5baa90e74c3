"""Storing a checkpoint: its blobs under a job, and then the commit."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensorkeep.catalog import blobs, checkpoints, jobs, messages, run_records, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.repository.job import Job, open_job
from tensorkeep.repository.repository import Repository
from tensorkeep.store import layout, writer
from tensorkeep.store.draft import Content, Draft, Written, again_if_expired
from tensorkeep.store.manifest import Label, Manifest
from tensorkeep.store.packs import PACK_SIZE, Blob, Pack


class Destination(NamedTuple):
    """The run that a checkpoint is committed to."""

    run_id: int
    owner: str | None = None
    """If given, the commit is refused once another process has taken the run over."""
    by_step: bool = False
    """Order it before the later steps that the run has, rather than make it the latest."""


class JobOutlet:
    """The `Outlet` of a job in this process. With `project`, only its blobs count as stored."""

    pack_size = PACK_SIZE

    def __init__(self, job: Job, project: str | None = None) -> None:
        self.id, self._job, self._project = job.id, job, project
        self._pack_of: dict[str, str] = {}

    def stored(self, ids: Collection[str]) -> Collection[str]:
        found = self._job.repo.query(lambda tx: blobs.sound_and_raw(tx, ids, self._project))
        self._pack_of.update({blob.id: blob.pack for blob in found.values()})
        return found.keys()

    def write_pack(self, blobs: Iterable[writer.Outgoing]) -> Pack:
        return writer.fill(self._job.new_pack(), blobs)

    def pin(self, ids: Collection[str]) -> Collection[str]:
        repo, names = self._job.repo, {self._pack_of[each] for each in ids}
        known = repo.query(lambda tx: blobs.pack_use(tx, names))
        whole = {pack.name for pack in known if repo.store.size(pack.name) == pack.size}

        def pin(tx: Tx) -> set[str]:
            found = set(blobs.sound_and_raw(tx, (i for i in ids if self._pack_of[i] in whole)))
            jobs.pin(tx, self.id, found)
            return found

        return repo.changed(pin)


def write_blobs(job: Job, contents: Sequence[Content]) -> Written:
    return writer.write_blobs(JobOutlet(job), contents)


def commit(
    job: Job, manifest: Manifest, written: Sequence[Written], destination: Destination
) -> Checkpoint:
    """Commit the work of one or more jobs as one checkpoint. On return it is durable and marked."""
    job.repo.store.put(layout.manifest(manifest.id), manifest.to_bytes())

    def stage(tx: Tx) -> list[Blob]:
        known = _add_new(tx, written)
        checkpoints.stage(tx, manifest, destination.run_id)
        return known

    def change(tx: Tx, known: list[Blob] | None) -> Checkpoint:
        # A repeat after a lost connection finds the checkpoint if the commit took effect.
        if known is not None or checkpoints.by_id(tx, manifest.id) is None:
            runs.check_owner(tx, destination.run_id, destination.owner or "")
            _complete(tx, written)
            _replace(tx, written, stage(tx) if known is None else known)
            _place(tx, manifest, destination)
        return checkpoints.by_ids(tx, [manifest.id])[manifest.id].checkpoint

    return job.commit_after(stage, change)


def add_written(tx: Tx, written: Sequence[Written]) -> None:
    """Complete the jobs and give their blobs rows, to which this transaction must then refer."""
    _complete(tx, written)
    _replace(tx, written, _add_new(tx, written))


def _complete(tx: Tx, written: Sequence[Written]) -> None:
    for part in written:
        jobs.complete(tx, part.job)


def _add_new(tx: Tx, written: Sequence[Written]) -> list[Blob]:
    """Add the packs, and the blobs that have no row. Returns those that have one."""
    packs = [pack for part in written for pack in part.packs]
    fresh = {blob.id: blob for pack in packs for blob in pack.blobs}
    known = [fresh.pop(each) for each in blobs.find(tx, fresh)]
    blobs.add_packs(tx, packs)
    blobs.insert(tx, fresh.values())
    return known


def _replace(tx: Tx, written: Sequence[Written], known: Sequence[Blob]) -> None:
    """Point the rows of these blobs at their fresh copies."""
    displaced = {blob.pack for blob in blobs.find(tx, (each.id for each in known)).values()}
    blobs.add(tx, known)
    blobs.condemn_empty(tx, displaced | {pack.name for part in written for pack in part.packs})


def _place(tx: Tx, manifest: Manifest, destination: Destination) -> None:
    run_id, owner, by_step = destination
    rank = checkpoints.backfill_rank(tx, run_id, manifest.label.step or 0) if by_step else None
    checkpoints.place(tx, manifest.id, run_id, rank)
    runs.update(tx, run_id, updated=tx.now)
    if not owner and manifest.label.signature:  # An average brings that of its last parent.
        runs.update(tx, run_id, signature=manifest.label.signature)
    if runs.by_id(tx, run_id).target != Target(manifest.label.project, manifest.label.run):
        run_records.publish(tx, run_id)  # It was renamed, and a rebuild must know whose this is.
    if manifest.label.file is None:
        messages.leave(tx, run_id, "checkpoint", manifest.id)


def save(
    repo: Repository,
    draft: Draft,
    label: Label,
    destination: Destination,
    created: float | None = None,
) -> Checkpoint:
    """Store a draft as a checkpoint, in a job of its own."""

    def attempt() -> Checkpoint:
        with open_job(repo, "save") as job:
            written = write_blobs(job, draft.contents)
            return commit(job, draft.manifest(written, label, created), [written], destination)

    return again_if_expired(attempt)
