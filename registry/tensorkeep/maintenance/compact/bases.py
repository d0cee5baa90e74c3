"""Choosing which checkpoints become differences from which later checkpoint."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from tensorkeep.catalog import blobs, checkpoints, policies
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import CorruptError, InvalidInputError
from tensorkeep.maintenance.compact import recode
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.records import Checkpoint, CompactReport
from tensorkeep.refs import Target
from tensorkeep.repository.blob_reader import DamagedBlobError, committed_manifest, note_damage
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.policy import from_rules
from tensorkeep.retention.rules import best_rules
from tensorkeep.weights.slots import slots

log = logging.getLogger("tensorkeep")

_REACH = 24
"""A checkpoint further than this many from its base becomes a base itself."""


def compact(repo: Repository, ask: Ask, *, at_least: int = 1) -> CompactReport:
    """Store older checkpoints as deltas from later ones.

    A base stays raw for good, so a run's latest checkpoint becomes one only when `at_least` others
    can share it. The schedule passes more than 1, or each pass would make a new base.
    """
    repo.check_vouched()
    runs, raw = _staying_raw(repo, ask)
    untouchable = repo.query(lambda tx: checkpoints.blobs_of(tx, raw))
    freed = _unless_damaged(repo, "A delta", partial(_inflate_orphans, repo)).bytes_freed
    tensors = 0
    for saved in runs:
        groups = repo.query(partial(_groups, saved=saved, raw=raw, untouchable=untouchable))
        for base, group in groups:
            if len(group) < at_least and base is saved[-1]:
                continue
            for checkpoint in group:
                code = partial(_code, repo, checkpoint, base, untouchable)
                done = _unless_damaged(repo, checkpoint, code)
                tensors, freed = tensors + done.tensors, freed + done.bytes_freed
    return CompactReport(tensors, freed)


def _unless_damaged(
    repo: Repository, what: object, work: Callable[[], CompactReport]
) -> CompactReport:
    """Do the work, but skip it with a warning if it meets damaged bytes."""
    try:
        return work()
    except CorruptError as error:
        # A pack that another process has just rewritten is missing too, and that is no damage.
        if not isinstance(error, DamagedBlobError) or note_damage(repo, error.blob):
            log.warning("%s was left as it is: %s", what, error)
        return CompactReport(0, 0)


def _staying_raw(repo: Repository, ask: Ask) -> tuple[list[list[Checkpoint]], set[str]]:
    """Each run's checkpoints, and the ids of the latest, best, pinned and registered ones."""
    rows, stored = repo.query(lambda tx: (checkpoints.live(tx, None), policies.every(tx, None)))
    protection = Protection(ask)
    protection.consult(rows)
    raw = {row.checkpoint.id for row in rows if protection.reasons(row)}
    runs = defaultdict(list)
    for row in rows:
        runs[Target(row.checkpoint.project, row.checkpoint.run)].append(row.checkpoint)
    for run, saved in runs.items():
        raw.add(saved[-1].id)
        if policy := policies.of_run(stored, run):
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


def _code(
    repo: Repository, checkpoint: Checkpoint, base: Checkpoint, untouchable: set[str]
) -> CompactReport:
    """Turn the checkpoint's blobs into deltas from their counterparts in `base`."""
    ids = checkpoint.id, base.id
    try:
        own, theirs = (slots(committed_manifest(repo, each)) for each in ids)
    except CorruptError:
        if len(repo.query(lambda tx: checkpoints.by_ids(tx, ids))) == len(ids):
            raise
        return CompactReport(0, 0)  # One of them has been freed meanwhile.
    slimmed = checkpoint.slimmed or base.slimmed
    pairs = {
        blob_id: recode.DeltaBase(theirs[slot].blob, width, optimizer)
        for slot, (blob_id, width, optimizer) in own.items()
        if slot in theirs and blob_id not in untouchable and not (optimizer and slimmed)
    }
    for pair in list(pairs.values()):
        pairs.pop(pair.base, None)
    return recode.to_deltas(repo, pairs)


def _inflate_orphans(repo: Repository) -> CompactReport:
    """Make deltas raw again where that is smaller than keeping a base only for them."""
    by_base = defaultdict(list)
    for blob in repo.query(blobs.on_abandoned_bases):
        by_base[blob.base].append(blob)
    wasteful = [
        blob.id
        for deltas in by_base.values()
        if sum(each.size - each.stored + recode.LEAST_BYTES for each in deltas) < deltas[0].size
        for blob in deltas
    ]
    return recode.to_raw(repo, wasteful)
