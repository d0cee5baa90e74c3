"""Giving blobs new copies: the rewriting of a pack, and the swap that compaction shares."""

import logging
from collections.abc import Callable, Sequence

from tensorkeep.catalog import blobs, holds, jobs
from tensorkeep.catalog.database import Tx
from tensorkeep.repository.blob_reader import BlobReader, DamagedBlobError, note_damage
from tensorkeep.repository.job import Job, open_job
from tensorkeep.repository.repository import Repository
from tensorkeep.store.packs import Blob, Pack

log = logging.getLogger("tensorkeep")


def pin_located(job: Job, find: Callable[[Tx], Sequence[str]]) -> dict[str, Blob]:
    """Pin blobs and their bases for the job, and say where they lie."""

    def change(tx: Tx) -> dict[str, Blob]:
        located = blobs.locate(tx, find(tx))
        jobs.pin(tx, job.id, located)
        return located

    return job.repo.changed(change)


def swap_in(job: Job, old: dict[str, Blob], packs: Sequence[Pack]) -> list[Blob]:
    """Commit the job: point each blob whose row is unchanged at its new copy. Returns those.

    If the transaction is repeated after it has committed, it only looks the result up.
    """
    fresh = [blob for pack in packs for blob in pack.blobs]

    def change(tx: Tx) -> list[Blob]:
        if holds.exists(tx, job.id) or jobs.is_dead(tx, job.id):
            jobs.complete(tx, job.id)
            blobs.add_packs(tx, packs)
            # Deltas have depth one: a base is raw, and never becomes a delta.
            bases = blobs.sound_and_raw(tx, {blob.base for blob in fresh if blob.base})
            taken = blobs.bases(tx, [blob.id for blob in fresh]) | bases.keys()
            for blob in fresh:
                same = blob.base == old[blob.id].base
                if same or blob.base is None or (blob.base in bases and blob.id not in taken):
                    blobs.swap(tx, old[blob.id], blob)
            touched = blobs.drop_unreachable(tx, old) | {blob.pack for blob in old.values()}
            blobs.condemn_empty(tx, touched | {pack.name for pack in packs})
            tx.advance()
        now = blobs.find(tx, [blob.id for blob in fresh])
        return [blob for blob in fresh if now.get(blob.id) == blob]

    return job.commit(change)


def repack(repo: Repository, name: str) -> int | None:
    """Copy a pack's live blobs to a new one. Returns its size, or None if the pack stays."""
    try:
        with open_job(repo, "repack") as job:
            located = pin_located(job, lambda tx: [blob.id for blob in blobs.in_pack(tx, name)])
            moving = sorted((b for b in located.values() if b.pack == name), key=lambda b: b.offset)
            packs = []
            if moving:
                writer = job.new_pack()
                for blob in moving:
                    with BlobReader(repo.store, located) as reader:
                        blocks = ((block, stored) for block, stored, _ in reader.blocks(blob))
                        writer.add(blob.id, blob.size, blocks, blob.base)
                packs.append(writer.finish())
            swap_in(job, located, packs)
            return packs[0].size if packs else None
    except DamagedBlobError as error:
        if note_damage(repo, error.blob):
            log.warning("%s was not rewritten: %s. Run `tensorkeep verify`.", name, error)
        return None
