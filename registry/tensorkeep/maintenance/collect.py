"""Freeing space: rows go in one transaction that condemns their files, which are unlinked after."""

from collections.abc import Collection, Iterable, Sequence

from tensorkeep.catalog import audit, blobs, checkpoints, holds, jobs, marks, trash
from tensorkeep.catalog.blobs import PackUse
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import UnavailableError
from tensorkeep.maintenance.protection import NO_ANSWER, Ask, Protection
from tensorkeep.maintenance.repack import repack
from tensorkeep.records import GcReport
from tensorkeep.refs import Target
from tensorkeep.store import layout
from tensorkeep.vault.vault import Vault


def _mostly_dead(pack: PackUse) -> bool:
    return pack.dead > pack.live or pack.bad_index


def _free(vault: Vault, due: Sequence[trash.Entry], ask: Ask) -> tuple[int, list[PackUse]]:
    """Empty these from the trash. Returns how many went, and the packs left partly dead."""
    if not due:
        return 0, []
    protection = Protection(ask)
    protection.consult(entry.row for entry in due)
    removals = {(entry.row.checkpoint.id, entry.item.part, entry.item.removed) for entry in due}

    def change(tx: Tx) -> tuple[int, list[PackUse]]:
        protection.look(tx)
        going: dict[str, set[str]] = {"checkpoint": set(), "optimizer": set()}
        revived = set()
        for row, item, _ in trash.entries(tx, None, of={key[0] for key in removals}):
            checkpoint_id, registered = row.checkpoint.id, protection.registered(row)
            if (checkpoint_id, item.part, item.removed) not in removals or checkpoint_id in revived:
                continue
            if (registered and registered != NO_ANSWER) or row.checkpoint.pinned:
                protection.remember(tx, [row])
                trash.take_back(tx, row, protection.reasons(row)[0])
                revived.add(checkpoint_id)
            elif protection.allows(row):
                going[item.part].add(checkpoint_id)
        released = trash.shed(tx, going["optimizer"] - going["checkpoint"])
        released |= trash.free(tx, going["checkpoint"])
        touched = blobs.condemn_empty(tx, blobs.drop_unreachable(tx, released))
        return len(going["checkpoint"]) + len(going["optimizer"]), touched

    return vault.changed(change)


def unlink_condemned(vault: Vault) -> int:
    """Returns the bytes that went."""
    names = vault.query(blobs.condemned_files)
    if not names:
        return 0
    # Any change writes the tombstones and the head, so a rebuild never looks for these files.
    vault.changed(lambda tx: None)
    freed = _delete(vault, names)
    vault.changed(lambda tx: blobs.forget_files(tx, names))
    return freed


def _delete(vault: Vault, names: Iterable[str]) -> int:
    freed = 0
    for name in names:
        freed += vault.store.size(name) or 0
        vault.store.delete(name)
    return freed


def rewrite(vault: Vault, packs: Iterable[PackUse]) -> tuple[int, int]:
    """Repack one at a time, which needs little room. Returns their number and the bytes freed."""
    count, freed = 0, unlink_condemned(vault)
    for pack in packs:
        if (written := repack(vault, pack.name)) is not None:
            count += 1
            freed += unlink_condemned(vault) - written
    return count, freed


def _files_of(vault: Vault, owners: Collection[str]) -> list[str]:
    folders = {folder for job in owners for folder in layout.folders_of(job)}
    listed = (name for folder in sorted(folders) for name, _ in vault.store.list(folder))
    return [name for name in listed if layout.job_of(name) in owners]


def _close_the_dead(vault: Vault) -> tuple[set[str], int]:
    """Drop the holds that have expired. Returns the jobs among them, and the bytes that went."""

    def change(tx: Tx) -> set[str]:
        for kind in ("lease", "watcher", "claim", "lock"):
            holds.drop_dead(tx, kind)
        return set(jobs.expire(tx))

    try:
        return vault.changed(change), 0
    except UnavailableError:
        # A killed job may have filled the disk. Its unfinished files can go while it is still
        # open, because no job commits without finishing them.
        vault.check_vouched()
        files = _files_of(vault, set(vault.query(jobs.stalled)))
        if not (unfinished := [name for name in files if name.endswith(".partial")]):
            raise
        freed = _delete(vault, unfinished)
        return vault.changed(change), freed


def after_routine(vault: Vault, run: Target, ask: Ask) -> None:
    """Free all but the last routine removal and slimming of the run, and whatever has expired."""

    def look(tx: Tx) -> tuple[list[trash.Entry], bool]:
        own = [entry for entry in trash.entries(tx, run) if entry.routine]
        last = {entry.item.part: entry for entry in own}
        earlier = [entry for entry in own if entry is not last[entry.item.part]]
        return earlier + trash.entries(tx, None, expired=True), bool(jobs.stalled(tx))

    due, stalled = vault.query(look)
    if stalled:
        _delete(vault, _files_of(vault, _close_the_dead(vault)[0]))
    rewrite(vault, filter(_mostly_dead, _free(vault, due, ask)[1]))


def gc(vault: Vault, ask: Ask, *, empty_trash: bool = False) -> GcReport:
    closed, freed = _close_the_dead(vault)
    freed += _delete(vault, _files_of(vault, vault.query(jobs.dead)))
    due = vault.query(lambda tx: trash.entries(tx, None, expired=not empty_trash))
    emptied, _ = _free(vault, due, ask)

    def drop_the_rest(tx: Tx) -> list[PackUse]:
        if emptied and empty_trash:
            audit.add(tx, "empty trash", None, f"{emptied} items, by hand")
        jobs.forget_old(tx)
        blobs.drop_unreachable(tx, None)
        return blobs.condemn_empty(tx, None)

    packs = vault.changed(drop_the_rest)
    wasteful = (pack for pack in packs if _mostly_dead(pack) or (empty_trash and pack.dead))
    repacked, rewritten = rewrite(vault, wasteful)
    listed = [name for name, _ in vault.store.list("")]
    _delete(vault, _superseded_marks(listed))
    unknown = _unknown(vault, listed)
    return GcReport(max(freed + rewritten, 0), emptied, repacked, len(closed), unknown)


def _superseded_marks(listed: Iterable[str]) -> list[str]:
    """A slow process may write a mark after another has replaced it with a tombstone."""
    found = [*filter(None, map(layout.parse_mark, listed))]
    freed = {mark.checkpoint for mark in found if mark.event == marks.FREED}
    return [mark.name for mark in found if mark.checkpoint in freed and mark.event != marks.FREED]


def _unknown(vault: Vault, listed: Iterable[str]) -> list[str]:
    """A file that was listed first is known to this later look at the catalog, or is gone."""

    def known(tx: Tx) -> tuple[set[str], set[str]]:
        names = {layout.IDENTITY, *blobs.condemned_files(tx), *(p.name for p in blobs.pack_use(tx))}
        names.update(map(layout.manifest, checkpoints.all_ids(tx)))
        return names, jobs.dead(tx) | {job.id for job in holds.find(tx, "job")}

    names, owners = vault.query(known)
    return sorted(
        name
        for name in listed
        if name not in names
        and layout.job_of(name) not in owners
        and layout.parse_mark(name) is None
        and layout.generation_of(name) is None
        and vault.store.size(name) is not None
    )
