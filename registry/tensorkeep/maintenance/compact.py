"""Rewriting older checkpoints' tensors as differences from a later checkpoint's."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from tensorkeep.catalog import blobs, checkpoints, policies
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import CorruptError
from tensorkeep.maintenance import collect
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.maintenance.repack import pin_located, swap_in
from tensorkeep.records import Checkpoint, CompactReport
from tensorkeep.refs import Target
from tensorkeep.retention.policy import from_rules
from tensorkeep.retention.rules import best_rules
from tensorkeep.settings import cpus
from tensorkeep.store import delta
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import PACK_SIZE, RAW, Blob, Block, Pack, PackWriter, checksum
from tensorkeep.store.threads import share
from tensorkeep.vault.jobs import Job, open_job
from tensorkeep.vault.reading import BlobReader, DamagedBlobError, note_damage, read_manifest
from tensorkeep.vault.vault import Vault
from tensorkeep.weights.entries import tensor_paths

log = logging.getLogger("tensorkeep")

_REACH = 24
"""A checkpoint further than this many from its base becomes a base itself."""
_LEAST_BYTES, _LEAST_SHARE = 512, 0.03
"""What the first block must save for a blob to be worth its slower reads and its bookkeeping."""

Blocks = Iterator[tuple[Block, bytes | memoryview]]
Recode = Callable[[BlobReader, Blob], tuple[Blocks, str | None] | None]


def _slots(manifest: Manifest) -> dict[tuple[object, ...], tuple[str, int, bool]]:
    """By what makes two checkpoints' blobs counterparts: the id, element width and part."""
    slots: dict[tuple[object, ...], tuple[str, int, bool]] = {}
    seen = set()
    for where, index in tensor_paths(manifest.tree):
        tensor = manifest.tensors[index]
        width = tensor.width // 2 if tensor.dtype.startswith("complex") else tensor.width
        for number, piece in enumerate(tensor.pieces):
            if piece.blob not in seen:
                seen.add(piece.blob)
                blob = manifest.blobs[piece.blob]
                slots[where, number, tensor.dtype, blob.size] = blob.id, width, blob.optimizer
    return slots


def _staying_raw(vault: Vault, ask: Ask) -> tuple[list[list[Checkpoint]], set[str]]:
    """Each run's checkpoints, and the ids of the latest, best, pinned and registered ones."""
    rows, stored = vault.query(lambda tx: (checkpoints.live(tx, None), policies.every(tx, None)))
    protection = Protection(ask)
    protection.consult(rows)
    raw = {row.checkpoint.id for row in rows if protection.reasons(row)}
    runs = defaultdict(list)
    for row in rows:
        runs[Target(row.checkpoint.project, row.checkpoint.run)].append(row.checkpoint)
    for run, saved in runs.items():
        raw.add(saved[-1].id)
        if policy := stored.get(str(run)) or stored.get(f"{run.project}/"):
            rules = best_rules(from_rules(policy.rules))
            raw.update(each.id for rule in rules for each, _ in rule.keeps(saved))
    return list(runs.values()), raw


def compact(vault: Vault, ask: Ask, *, at_least: int = 1) -> CompactReport:
    """A base stays raw for good, so frequent callers wait until `at_least` can share one."""
    vault.changed(lambda tx: None)
    runs, raw = _staying_raw(vault, ask)
    untouchable = vault.query(lambda tx: checkpoints.blobs_of(tx, raw))
    tensors, freed = 0, _inflate_orphans(vault)
    for saved in runs:
        for base, group in _groups(vault, saved, raw, untouchable):
            if len(group) < at_least and base is saved[-1]:
                continue
            for checkpoint in group:
                try:
                    count, saving = _code(vault, checkpoint, base, untouchable)
                except CorruptError as error:
                    if isinstance(error, DamagedBlobError):
                        note_damage(vault, error.blob)
                    log.warning("%s was not compacted: %s", checkpoint, error)
                    continue
                tensors, freed = tensors + count, freed + saving
    return CompactReport(tensors, freed)


def _groups(
    vault: Vault, saved: Sequence[Checkpoint], raw: set[str], untouchable: set[str]
) -> list[tuple[Checkpoint, list[Checkpoint]]]:
    """Each base, with the checkpoints before it that are still raw.

    The base is the later one, since policies remove the oldest first: then no removed checkpoint
    has to stay on disk as the base of another.
    """
    groups: list[tuple[Checkpoint, list[Checkpoint]]] = []
    distance = 0
    for checkpoint in reversed(saved):

        def state(tx: Tx, checkpoint: Checkpoint = checkpoint) -> tuple[bool, bool]:
            own = checkpoints.blobs_of(tx, [checkpoint.id]) - untouchable
            return bool(blobs.bases(tx, own)), any(b.base for b in blobs.find(tx, own).values())

        is_base, is_coded = (True, False) if checkpoint.id in raw else vault.query(state)
        distance += 1
        if not is_coded and (is_base or distance > _REACH):
            groups.append((checkpoint, []))
            distance = 0
        elif not is_coded:
            groups[-1][1].append(checkpoint)
    return groups


def _code(
    vault: Vault, checkpoint: Checkpoint, base: Checkpoint, untouchable: set[str]
) -> tuple[int, int]:
    own, theirs = (_slots(read_manifest(vault.store, each.id)) for each in (checkpoint, base))
    slimmed = checkpoint.slimmed or base.slimmed
    pairs = {
        blob_id: (theirs[slot][0], width)
        for slot, (blob_id, width, optimizer) in own.items()
        if slot in theirs and blob_id not in untouchable and not (optimizer and slimmed)
    }
    for base_id, _ in list(pairs.values()):
        pairs.pop(base_id, None)
    if not pairs:
        return 0, 0

    def recode(reader: BlobReader, blob: Blob) -> tuple[Blocks, str | None] | None:
        base_id, width = pairs[blob.id]
        other = reader.located.get(base_id)
        if blob.base or other is None or other.base:
            return None
        blocks = _differences(reader, blob, other, width if width in delta.WIDTHS else 1)
        first = next(blocks)
        whole = next(blob.blocks())[1].length
        pays = whole - first[0].length >= max(_LEAST_BYTES, whole * _LEAST_SHARE)
        return (chain([first], blocks), base_id) if pays else None

    optimizer = {blob_id for blob_id, _, part in own.values() if part}
    return _replace(
        vault, list(pairs), [base_id for base_id, _ in pairs.values()], recode, optimizer
    )


def _differences(reader: BlobReader, blob: Blob, base: Blob, width: int) -> Blocks:
    for (block, _, data), (_, _, other) in zip(
        reader.blocks(blob), reader.blocks(base), strict=True
    ):
        codec, coded = delta.encode(data, other, width)
        if codec != RAW:
            # The raw copy is about to go, so the way back is tried while it is still there.
            delta.decode(memoryview(coded), codec, other)
            if checksum(other) != block.checksum:
                codec, coded = RAW, data
        yield Block(codec, len(coded), block.checksum), coded


def _inflate_orphans(vault: Vault) -> int:
    """Undo deltas that take more room, with the base that stays only for them, than raw."""
    by_base = defaultdict(list)
    for blob in vault.query(blobs.on_abandoned_bases):
        by_base[blob.base].append(blob)
    wasteful = [
        blob.id
        for deltas in by_base.values()
        if sum(each.size - each.stored for each in deltas) + _LEAST_BYTES < deltas[0].size
        for blob in deltas
    ]

    def recode(reader: BlobReader, blob: Blob) -> tuple[Blocks, str | None]:
        decoded = reader.blocks(blob)
        return ((Block(RAW, len(data), block.checksum), data) for block, _, data in decoded), None

    try:
        return _replace(vault, wasteful, [], recode, set())[1] if wasteful else 0
    except DamagedBlobError as error:
        note_damage(vault, error.blob)
        log.warning("Some compacted tensors were left as they are: %s", error)
        return 0


def _replace(
    vault: Vault, ids: list[str], bases: list[str], recode: Recode, optimizer: set[str]
) -> tuple[int, int]:
    """Give blobs new copies and free the old. Returns their number, and the bytes freed."""
    with open_job(vault, "compaction") as job:
        located = pin_located(job, lambda tx: [*ids, *bases])
        taken = vault.query(lambda tx: blobs.bases(tx, ids))
        todo = [located[each] for each in ids if each in located and each not in taken]
        packs: list[Pack] = []
        share(
            lambda drawn: _write(job, drawn, located, recode, optimizer, packs),
            todo,
            min(cpus(), 8),
        )
        swapped = swap_in(job, located, packs)
    old = [located[blob.id] for blob in swapped]
    touched = {blob.pack for blob in old} | {located[blob.base].pack for blob in old if blob.base}
    use = vault.query(lambda tx: blobs.pack_use(tx, touched | {pack.name for pack in packs}))
    _, freed = collect.rewrite(vault, [pack for pack in use if pack.dead])
    return len(swapped), freed - sum(pack.size for pack in packs)


def _write(
    job: Job,
    todo: Iterator[Blob],
    located: dict[str, Blob],
    recode: Recode,
    optimizer: set[str],
    packs: list[Pack],
) -> None:
    writers: dict[bool, PackWriter] = {}
    for blob in todo:
        with BlobReader(job.vault.store, located) as reader:
            if recoded := recode(reader, blob):
                part = blob.id in optimizer
                if part not in writers:
                    writers[part] = job.new_pack()
                writers[part].add(blob.id, blob.size, *recoded)
                if writers[part].size >= PACK_SIZE:
                    packs.append(writers.pop(part).finish())
    packs.extend([writer.finish() for writer in writers.values()])
