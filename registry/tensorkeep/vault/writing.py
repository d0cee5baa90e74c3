"""Writing a checkpoint: hash, write what is new, pin what is reused, commit."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from tensorkeep.catalog import blobs, checkpoints, jobs, messages, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError
from tensorkeep.records import Checkpoint
from tensorkeep.store import layout, tree
from tensorkeep.store.manifest import BlobRef, Label, Manifest, Tensor
from tensorkeep.store.packs import PACK_SIZE, RAW, Block, Pack, PackWriter, checksum
from tensorkeep.store.threads import share
from tensorkeep.vault.jobs import Job, open_job
from tensorkeep.vault.vault import Vault

_BATCH = 16 << 20
"""Bytes hashed between two looks at the catalog."""


class ChangedError(ConflictError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The data changed while it was being saved, so nothing was stored. Pause whatever "
            "writes to it, or save a state with background=True, which copies it."
        )


class Content(NamedTuple):
    """The bytes of one blob."""

    size: int
    blocks: Callable[[], Iterable[memoryview]]
    """Yields private memory, BLOCK bytes at a time. Each is valid until the next is drawn."""
    optimizer: bool = False
    steady: bool = True
    """False if its source can change between the pass that hashes and the pass that writes."""


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is not stored yet. The pieces of its tensors index `contents`."""

    tree: tree.Node
    tensors: list[Tensor]
    contents: list[Content]


class Written(NamedTuple):
    job: str
    blobs: list[BlobRef]
    packs: list[Pack]


class Destination(NamedTuple):
    run_id: int
    owner: str | None = None
    """If given, the commit is refused once another process has taken the run over."""
    by_step: bool = False
    """Order it before the later steps that the run has, rather than make it the latest."""


class _Writer:
    def __init__(self, job: Job, contents: Sequence[Content]) -> None:
        self._job = job
        self._contents = contents
        self._ids = [""] * len(contents)
        self._sums: list[list[int]] = [[] for _ in contents]
        self._first: dict[str, int] = {}
        self._reused: dict[str, str] = {}
        self._packs: list[Pack] = []
        self._lock = threading.Lock()

    def write(self) -> Written:
        # They mostly wait for the disk. Each one that copies its own blocks holds memory for them.
        threads = 8 if all(content.steady for content in self._contents) else 4
        share(lambda batches: self._write(map(self._new_in, batches)), self._batches(), threads)
        if gone := self._pin():
            share(self._write, [[self._first[blob_id]] for blob_id in gone], threads)
        refs = [
            BlobRef(i, c.size, c.optimizer) for i, c in zip(self._ids, self._contents, strict=True)
        ]
        return Written(self._job.id, refs, self._packs)

    def _batches(self) -> Iterator[list[int]]:
        for optimizer in (False, True):
            batch: list[int] = []
            size = 0
            for index, content in enumerate(self._contents):
                if content.optimizer == optimizer:
                    batch.append(index)
                    size += content.size
                    if size >= _BATCH:
                        yield batch
                        batch, size = [], 0
            if batch:
                yield batch

    def _new_in(self, batch: list[int]) -> list[int]:
        for index in batch:
            digest = blake3()
            for block in self._contents[index].blocks():
                digest.update(block)
                self._sums[index].append(checksum(block))
            self._ids[index] = digest.hexdigest()
        with self._lock:
            mine = {self._ids[i]: i for i in batch if self._first.setdefault(self._ids[i], i) == i}
        stored = self._job.vault.query(lambda tx: blobs.sound_and_raw(tx, mine))
        self._reused.update({blob.id: blob.pack for blob in stored.values()})
        return [index for blob_id, index in mine.items() if blob_id not in stored]

    def _write(self, batches: Iterator[list[int]]) -> None:
        # Optimizer state has packs of its own, so that slimming frees whole files.
        packs: dict[bool, PackWriter] = {}
        for batch in batches:
            for index in batch:
                content = self._contents[index]
                if content.optimizer not in packs:
                    packs[content.optimizer] = self._job.new_pack()
                pack = packs[content.optimizer]
                pack.add(self._ids[index], content.size, self._blocks(index))
                if pack.size >= PACK_SIZE:
                    self._packs.append(packs.pop(content.optimizer).finish())
        self._packs.extend([pack.finish() for pack in packs.values()])

    def _blocks(self, index: int) -> Iterator[tuple[Block, memoryview]]:
        content = self._contents[index]
        for block, expected in zip(content.blocks(), self._sums[index], strict=True):
            if not content.steady and checksum(block) != expected:
                raise ChangedError
            yield Block(RAW, len(block), expected), block

    def _pin(self) -> set[str]:
        """Pin the blobs to reuse. Returns those that have to be written after all."""
        if not self._reused:
            return set()
        vault = self._job.vault
        names = set(self._reused.values())
        known = vault.query(lambda tx: blobs.pack_use(tx, names))
        whole = {pack.name for pack in known if vault.store.size(pack.name) == pack.size}

        def pin(tx: Tx) -> set[str]:
            usable = (blob_id for blob_id, pack in self._reused.items() if pack in whole)
            found = set(blobs.sound_and_raw(tx, usable))
            jobs.pin(tx, self._job.id, found)
            return found

        return self._reused.keys() - vault.changed(pin)


def write_blobs(job: Job, contents: Sequence[Content]) -> Written:
    """Make each content durable, or pin the stored blob that equals it."""
    return _Writer(job, contents).write()


def commit(
    job: Job, manifest: Manifest, written: Sequence[Written], destination: Destination
) -> Checkpoint:
    """Commit the work of one or more jobs as one checkpoint. On return it is durable and marked."""
    job.vault.store.put(layout.manifest(manifest.id), manifest.to_bytes())

    def change(tx: Tx) -> Checkpoint:
        # After a lost connection, this is how the catalog says that the commit took effect.
        if checkpoints.by_id(tx, manifest.id) is None:
            _add(tx, manifest, written, destination)
        return checkpoints.by_ids(tx, [manifest.id])[manifest.id].checkpoint

    return job.commit(change)


def _add(tx: Tx, manifest: Manifest, written: Sequence[Written], destination: Destination) -> None:
    run_id, owner, by_step = destination
    if owner:
        runs.check_owner(tx, run_id, owner)
    for part in written:
        jobs.complete(tx, part.job)
    packs = [pack for part in written for pack in part.packs]
    fresh = {blob.id: blob for pack in packs for blob in pack.blobs}
    displaced = {blob.pack for blob in blobs.find(tx, fresh).values()}
    blobs.add_packs(tx, packs)
    blobs.add(tx, fresh.values())
    blobs.condemn_empty(tx, displaced | {pack.name for pack in packs})
    rank = checkpoints.backfill_rank(tx, run_id, manifest.label.step or 0) if by_step else None
    checkpoints.add(tx, manifest, run_id, rank)
    runs.update(tx, run_id, updated=tx.now)
    if manifest.label.file is None:
        messages.leave(tx, run_id, "checkpoint", manifest.id)


def save(
    vault: Vault, draft: Draft, label: Label, destination: Destination, created: float | None = None
) -> Checkpoint:
    def attempt() -> Checkpoint:
        with open_job(vault, "save") as job:
            written = write_blobs(job, draft.contents)
            when = created or time.time()
            manifest = Manifest(job.id, when, label, draft.tree, draft.tensors, written.blobs)
            return commit(job, manifest, [written], destination)

    try:
        return attempt()
    except jobs.JobExpiredError:
        # This process was frozen and its files may be gone, but it still has the bytes.
        return attempt()
