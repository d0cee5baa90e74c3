"""Choosing which checkpoints become differences from which later checkpoint."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from tensorkeep.catalog import blobs, checkpoints, policies
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import CorruptError, InvalidInputError
from tensorkeep.maintenance import recode
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.records import Checkpoint, CompactReport
from tensorkeep.refs import Target
from tensorkeep.retention.policy import from_rules
from tensorkeep.retention.rules import best_rules
from tensorkeep.store.manifest import Manifest
from tensorkeep.vault.reading import DamagedBlobError, note_damage, read_manifest
from tensorkeep.vault.vault import Vault
from tensorkeep.weights.entries import tensor_paths

log = logging.getLogger("tensorkeep")

_REACH = 24
"""A checkpoint further than this many from its base becomes a base itself."""


def compact(vault: Vault, ask: Ask, *, at_least: int = 1) -> CompactReport:
    """A base stays raw for good, so frequent callers wait until `at_least` can share one."""
    vault.check_vouched()
    runs, raw = _staying_raw(vault, ask)
    untouchable = vault.query(lambda tx: checkpoints.blobs_of(tx, raw))
    freed = _unless_damaged(vault, "A delta", partial(_inflate_orphans, vault)).bytes_freed
    tensors = 0
    for saved in runs:
        groups = vault.query(partial(_groups, saved=saved, raw=raw, untouchable=untouchable))
        for base, group in groups:
            if len(group) < at_least and base is saved[-1]:
                continue
            for checkpoint in group:
                code = partial(_code, vault, checkpoint, base, untouchable)
                done = _unless_damaged(vault, checkpoint, code)
                tensors, freed = tensors + done.tensors, freed + done.bytes_freed
    return CompactReport(tensors, freed)


def _unless_damaged(vault: Vault, what: object, work: Callable[[], CompactReport]) -> CompactReport:
    try:
        return work()
    except CorruptError as error:
        # A pack that another process has just rewritten is missing too, and that is no damage.
        if not isinstance(error, DamagedBlobError) or note_damage(vault, error.blob):
            log.warning("%s was left as it is: %s", what, error)
        return CompactReport(0, 0)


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
            try:
                rules = best_rules(from_rules(policy.rules))
                raw.update(each.id for rule in rules for each, _ in rule.keeps(saved))
            except InvalidInputError:  # A later release's policy. Any of them may be the best.
                raw.update(each.id for each in saved)
    return list(runs.values()), raw


def _groups(
    tx: Tx, saved: Sequence[Checkpoint], raw: set[str], untouchable: set[str]
) -> list[tuple[Checkpoint, list[Checkpoint]]]:
    """Each base, with the checkpoints before it that are still raw.

    The base is the later one, since policies remove the oldest first: then no removed checkpoint
    has to stay on disk as the base of another.
    """
    groups: list[tuple[Checkpoint, list[Checkpoint]]] = []
    distance = 0
    for checkpoint in reversed(saved):
        distance += 1
        own = checkpoints.blobs_of(tx, [checkpoint.id])
        if checkpoint.id not in raw:
            own -= untouchable
        if any(blob.base for blob in blobs.find(tx, own).values()):
            continue
        if checkpoint.id in raw or blobs.bases(tx, own) or distance > _REACH or not groups:
            groups.append((checkpoint, []))
            distance = 0
        else:
            groups[-1][1].append(checkpoint)
    return groups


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


def _code(
    vault: Vault, checkpoint: Checkpoint, base: Checkpoint, untouchable: set[str]
) -> CompactReport:
    ids = checkpoint.id, base.id
    try:
        own, theirs = (_slots(read_manifest(vault.store, each)) for each in ids)
    except CorruptError:
        if len(vault.query(lambda tx: checkpoints.by_ids(tx, ids))) == len(ids):
            raise
        return CompactReport(0, 0)  # One of them has been freed meanwhile.
    slimmed = checkpoint.slimmed or base.slimmed
    pairs = {
        blob_id: recode.Pairing(theirs[slot][0], width, optimizer)
        for slot, (blob_id, width, optimizer) in own.items()
        if slot in theirs and blob_id not in untouchable and not (optimizer and slimmed)
    }
    for pair in list(pairs.values()):
        pairs.pop(pair.base, None)
    return recode.to_deltas(vault, pairs)


def _inflate_orphans(vault: Vault) -> CompactReport:
    """Undo deltas that take more room, with the base that stays only for them, than raw."""
    by_base = defaultdict(list)
    for blob in vault.query(blobs.on_abandoned_bases):
        by_base[blob.base].append(blob)
    wasteful = [
        blob.id
        for deltas in by_base.values()
        if sum(each.size - each.stored + recode.LEAST_BYTES for each in deltas) < deltas[0].size
        for blob in deltas
    ]
    return recode.to_raw(vault, wasteful)
