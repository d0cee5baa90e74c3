"""Freeing space. One transaction drops the rows and lists their files, which are then unlinked."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from tensorkeep.catalog import (
    audit,
    blobs,
    checkpoints,
    holds,
    jobs,
    marks,
    run_trash,
    runs,
    schema,
    standings,
    trash,
)
from tensorkeep.catalog.blobs import PackUse
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance import debris, folding
from tensorkeep.maintenance.protection import NO_ANSWER, Ask, Protection
from tensorkeep.maintenance.repack import repack
from tensorkeep.records import Decision, GcReport
from tensorkeep.refs import Target
from tensorkeep.repository.repository import OvertakenError, Repository
from tensorkeep.store import layout, tombstones

_SETTLING_SECONDS = 0.1
_JUST_MIRRORED = "MLflow heard of it just now, and must be asked again"


def _mostly_dead(pack: PackUse) -> bool:
    return pack.dead > pack.live or pack.bad_index


class _Freed(NamedTuple):
    items: int
    packs: list[PackUse]
    """Those that are left partly dead."""
    stayed: list[Decision]


class _Dropped(NamedTuple):
    """What was dropped ahead of the gate, in the hope that nothing would come to protect it."""

    parts: dict[trash.Part, set[str]]
    packs: set[str]
    shared: set[str]
    """The blobs that others still held, and may have let go since."""


def _drop_ahead(due: Sequence[trash.TrashRow], protection: Protection, tx: Tx) -> _Dropped:
    protection.look(tx)
    parts: dict[trash.Part, set[str]] = {"checkpoint": set(), "optimizer": set()}
    for row, item, _ in due:
        if protection.allows(row):
            parts[item.part].add(row.checkpoint.id)
    released = {blob for part, ids in parts.items() for blob in trash.release(tx, ids, part)}
    packs = blobs.drop_unreachable(tx, released)
    return _Dropped(parts, packs, set(blobs.find(tx, released)))


def _free(
    repo: Repository, due: Sequence[trash.TrashRow], ask: Ask, *, by_hand: bool = False
) -> _Freed:
    """Empty these from the trash.

    One that has been pinned or registered since its removal is undeleted instead, with its run.
    """
    if not due:
        return _Freed(0, [], [])
    protection = Protection(ask)
    protection.consult(entry.row for entry in due)
    removals = {(entry.row.checkpoint.id, entry.item.part, entry.item.removed) for entry in due}

    def change(tx: Tx, dropped: _Dropped | None) -> _Freed:
        protection.look(tx)
        if not by_hand:
            trash.redate(tx)
        going: dict[str, set[str]] = {"checkpoint": set(), "optimizer": set()}
        revived: set[str] = set()
        held: dict[str, list[str]] = {}
        for row, item, _ in trash.entries(tx, None, of={key[0] for key in removals}):
            checkpoint_id, registered = row.checkpoint.id, protection.registered(row)
            if (checkpoint_id, item.part, item.removed) not in removals or checkpoint_id in revived:
                continue
            if (registered and registered != NO_ANSWER) or row.checkpoint.pinned:
                protection.remember(tx, [row])
                why = protection.reasons(row)[0]
                if (run := runs.by_id(tx, row.run_id)).removed is not None:
                    revived |= (along := run_trash.take_back(tx, run, why))
                    held |= {each: ["undeleted with its run"] for each in along}
                trash.take_back(tx, row, why)
                revived.add(checkpoint_id)
                held[checkpoint_id] = [f"undeleted, since it is {why}"]
            elif protection.allows(row):
                going[item.part].add(checkpoint_id)
            else:
                held[checkpoint_id] = protection.reasons(row) or [_JUST_MIRRORED]
        going["checkpoint"] -= revived
        parts, packs, shared = dropped or ({}, set(), set())
        if any(ids - going[part] - going["checkpoint"] for part, ids in parts.items()):
            raise OvertakenError
        released = trash.shed(tx, going["optimizer"] - going["checkpoint"])
        released |= trash.free(tx, going["checkpoint"])
        touched = blobs.condemn_empty(tx, packs | blobs.drop_unreachable(tx, released | shared))
        rows = checkpoints.by_ids(tx, held)
        stayed = [Decision(rows[each].checkpoint, tuple(why)) for each, why in held.items()]
        return _Freed(len(going["checkpoint"]) + len(going["optimizer"]), touched, stayed)

    return repo.changed_after(partial(_drop_ahead, due, protection), change)


def _free_runs(repo: Repository, *, expired: bool) -> int:
    """Free the runs in the trash that have no checkpoints left. Returns their number."""

    def free(run_id: int, tx: Tx) -> bool:
        due = run_trash.due(tx, expired=expired, run_id=run_id)
        for run in due:
            run_trash.free(tx, run)
        return bool(due)

    # Each in a transaction of its own, since a run may have millions of points.
    found = repo.query(lambda tx: run_trash.due(tx, expired=expired))
    return sum(repo.changed(partial(free, run.id)) for run in found)


def unlink_condemned(repo: Repository) -> int:
    """Delete the files that transactions have listed for it. Returns the bytes freed."""
    names = repo.query(blobs.condemned_files)
    if not names:
        return 0
    # The store gets the tombstones and head first, so no rebuild looks for these files.
    repo.catch_up()
    freed = debris.delete(repo, names)
    repo.changed(lambda tx: blobs.forget_files(tx, names))
    return freed


def rewrite(repo: Repository, packs: Iterable[PackUse]) -> tuple[int, int]:
    """Repack one at a time, which needs little room. Returns their number and the bytes freed."""
    count, freed = 0, unlink_condemned(repo)
    for pack in packs:
        if (written := repack(repo, pack.name)) is not None:
            count += 1
            freed += unlink_condemned(repo) - written
    return count, freed


def after_routine(repo: Repository, run: Target, ask: Ask) -> None:
    """Free all but the run's last routine removal of each kind, and whatever has expired."""

    def look(tx: Tx) -> tuple[list[trash.TrashRow], bool, list[layout.Mark]]:
        own = [entry for entry in trash.entries(tx, run) if entry.routine]
        last = {(entry.item.part, entry.row.file): entry for entry in own}
        earlier = [entry for entry in own if entry is not last[entry.item.part, entry.row.file]]
        due = earlier + trash.entries(tx, None, expired=True)
        return due, bool(jobs.stalled(tx)), marks.loose_tombstones(tx)

    due, stalled, loose = repo.query(look)
    if stalled:
        debris.clear(repo)
    packs = _free(repo, due, ask).packs
    _free_runs(repo, expired=True)
    rewrite(repo, filter(_mostly_dead, packs))
    if len(loose) >= folding.ROUTINE:
        folding.fold(repo, loose)


def gc(repo: Repository, ask: Ask, *, empty_trash: bool = False) -> GcReport:
    """Delete debris, free what has expired in the trash, and repack packs that are mostly dead."""
    closed, freed = debris.close_the_dead(repo)
    freed += debris.delete(repo, debris.files_of(repo, repo.query(jobs.dead)))
    due = repo.query(lambda tx: trash.entries(tx, None, expired=not empty_trash))
    emptied, _, stayed = _free(repo, due, ask, by_hand=empty_trash)
    freed_runs = _free_runs(repo, expired=not empty_trash)

    def drop_the_rest(tx: Tx) -> list[PackUse]:
        if emptied and empty_trash:
            audit.add(tx, "empty trash", None, f"{emptied} items, by hand")
        jobs.forget_old(tx)
        blobs.drop_unreachable(tx, None)
        return blobs.condemn_empty(tx, None)

    published = repo.query(schema.header).generation  # By the end of the next change.
    packs = repo.changed(drop_the_rest)
    wasteful = (pack for pack in packs if _mostly_dead(pack) or (empty_trash and pack.dead))
    repacked, rewritten = rewrite(repo, wasteful)
    listed = [name for name, _ in repo.store.list("")]
    freed += debris.delete(repo, _superseded_marks(repo, listed, published))
    freed += debris.delete(repo, _superseded_manifests(repo, listed))
    loose = {m for m in map(layout.parse_mark, listed) if m and m.event == marks.FREED}
    if loose or any(map(tombstones.is_unfinished, listed)):
        freed += sum(tombstones.lists(repo.store).values())
        folding.fold(repo, loose)
        freed -= sum(tombstones.lists(repo.store).values())
    _settle_runs(repo)
    counts = emptied, repacked, len(closed)
    return GcReport(max(freed + rewritten, 0), *counts, _unknown(repo, listed), freed_runs, stayed)


def _settle_runs(repo: Repository) -> None:
    """Store what listings would otherwise work out. Each transaction leaves the gate soon."""
    waiting = repo.query(standings.unsettled)

    def settle_some(tx: Tx) -> int:
        began = time.monotonic()
        for count, run_id in enumerate(reversed(waiting)):
            if count and time.monotonic() - began > _SETTLING_SECONDS:
                return count
            standings.settle(tx, run_id)
        return len(waiting)

    while waiting:
        del waiting[-repo.changed(settle_some) :]


def _superseded_marks(repo: Repository, listed: Sequence[str], published: int) -> list[str]:
    """The marks of what was freed, and runs' earlier records. A slow process may write one late.

    A killed one may also leave a record unfinished. Those up to the generation `published` are
    stored by now, or replaced.
    """
    found = {name: mark for name in listed if (mark := layout.parse_mark(name))}
    freed = tombstones.read_all(repo.store)[0]
    freed.update(mark.checkpoint for mark in found.values() if mark.event == marks.FREED)
    latest = {m.checkpoint: m.generation for m in sorted(found.values()) if m.event == marks.RUN}
    unfinished = [n for n in listed if (m := _unfinished_record(n)) and m.generation <= published]
    return unfinished + [
        name
        for name, mark in found.items()
        if mark.event != marks.FREED
        and (mark.checkpoint in freed or mark.generation < latest.get(mark.checkpoint, 0))
    ]


def _unfinished_record(name: str) -> layout.Mark | None:
    return layout.parse_mark(name.rsplit(".", 2)[0]) if name.endswith(".partial") else None


def _superseded_manifests(repo: Repository, listed: Iterable[str]) -> list[str]:
    """What writers of copied checkpoints' manifests have left: any process may be one of those.

    A killed one leaves an unfinished file, and a slow one may write after the checkpoint is freed.
    """
    owners = {
        name: owner
        for name in listed
        if name.startswith(layout.MANIFESTS) and (owner := layout.job_of(name))
    }
    freed = repo.query(lambda tx: marks.freed(tx, owners.values()))
    return [
        name
        for name, owner in owners.items()
        if owner in freed or (name.endswith(".partial") and layout.manifest(owner) in owners)
    ]


def _unknown(repo: Repository, listed: Iterable[str]) -> list[str]:
    """Those of the listed files that are not the catalog's.

    The catalog is read after the listing, so each of its files is known to it by then, or gone.
    """

    def known(tx: Tx) -> tuple[set[str], set[str]]:
        names = {layout.IDENTITY, *blobs.condemned_files(tx), *(p.name for p in blobs.pack_use(tx))}
        names.update(map(layout.manifest, checkpoints.all_ids(tx)))
        return names, jobs.dead(tx) | {job.id for job in holds.find(tx, "job")}

    names, owners = repo.query(known)
    return sorted(
        name
        for name in listed
        if name not in names
        and layout.job_of(name) not in owners
        and layout.parse_mark(name) is None
        and layout.generation_of(name) is None
        and _unfinished_record(name) is None
        and not (tombstones.is_list(name) or tombstones.is_unfinished(name))
        and repo.store.size(name) is not None
    )
