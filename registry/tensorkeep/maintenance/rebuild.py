"""Bringing a lost, foreign or outdated catalog in line with the store."""

from contextlib import suppress
from dataclasses import replace

from tensorkeep.catalog import (
    audit,
    blobs,
    checkpoints,
    holds,
    jobs,
    marks,
    messages,
    recovery,
    runs,
    schema,
    trash,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, CorruptError, NotFoundError
from tensorkeep.maintenance.scan import Copies, History, histories
from tensorkeep.records import RebuildReport
from tensorkeep.refs import Target
from tensorkeep.store import layout
from tensorkeep.store.base import Store
from tensorkeep.store.manifest import Manifest
from tensorkeep.vault.reading import read_manifest
from tensorkeep.vault.vault import MLFLOW_FILE, Vault, claim, heads, identity

_ONLY_IN_THE_CATALOG = [
    "logged metrics",
    "evaluation results",
    "retention policies",
    "runs' status, environments and links to MLflow",
    "runs that saved nothing",
    "the audit log",
    "tokens",
]


def _open(vault: Vault) -> tuple[Store, str | None]:
    """The store and its registry's id, with a catalog made if there is none."""
    found = schema.revision(vault.database)
    header = None
    if found:
        schema.check_current(vault.database, found)
        with vault.database.read() as tx:
            header = schema.header(tx)
    store = vault.find_store(None if vault.store_given else header)
    owner = None
    with suppress(CorruptError):
        owner = identity(store)
    if owner is None and not heads(store):
        raise NotFoundError(
            f"{store.url} holds no store to rebuild from. Mount it, or name it with --store."
        )
    vault.create_catalog()
    return store, owner


def rebuild(vault: Vault) -> RebuildReport:
    store, owner = _open(vault)
    with vault.database.gate() as tx:
        header = schema.header(tx)
        own = header.id == (owner or header.id)
        stopped = [job.id for job in holds.find(tx, "job")]
        remembered = blobs.find(tx, blobs.all_ids(tx)).values() if own else []
        owed = marks.unwritten(tx) if own else []
        going = {*blobs.condemned_files(tx), *jobs.dead(tx)} if own else set()
    seen = max(heads(store), default=0)
    # A head beyond the catalog makes every other process read-only until this one has finished.
    fence = max(seen, header.generation) + 1
    store.put(layout.head(fence), b"")
    for mark in owed:
        store.put(mark.name, b"")
    if owner is None:
        claim(store, header.id)

    found = histories(store, owed)
    manifests, problems = _manifests(store, found)
    copies = Copies(store, list(remembered), going)
    needed = {
        blob.id
        for manifest in manifests
        for blob in manifest.blobs
        if not (blob.optimizer and found[manifest.id].shed)
    }
    chosen = copies.choose(needed)
    present = {blob.id for blob in chosen}
    problems += copies.unreadable.values()
    mirrored = _may_be_mirrored(vault, header)

    with vault.database.gate() as tx:
        if schema.header(tx).generation != header.generation:
            raise ConflictError("The registry changed during the rebuild. Run it again.")
        last = max((mark.generation for each in found.values() for mark in each.marks), default=0)
        schema.update(tx, id=owner or header.id, generation=max(fence, last))
        if vault.store_given:
            schema.update(tx, store=vault.store_setting)
        tx.advance()
        before = checkpoints.by_ids(tx, checkpoints.all_ids(tx))
        # Packs that nothing needs are left unknown, and so alone, if anything could not be read.
        known = set() if problems else {pack.name for pack in blobs.pack_use(tx)}
        used = {blob.pack for blob in chosen}
        vanished = before.keys() - {manifest.id for manifest in manifests}
        problems += [
            f"{before[each].checkpoint} is in the catalog, but the store has no trace of it"
            for each in vanished - found.keys()
        ]
        recovery.clear(tx, vanished, keep_own_records=own)
        blobs.add_packs(
            tx, [p for p in copies.packs.values() if p.name in used | known], verified=0
        )
        blobs.add(tx, chosen)
        committed = found.keys() | set(map(layout.job_of, used))
        jobs.bury(tx, [job for job in stopped if own and job not in committed])
        for manifest in manifests:
            absent = {blob.id for blob in manifest.blobs} - present
            if absent & needed:
                problems.append(f"{_name(manifest)} lacks tensors; `tensorkeep verify` names them")
            _restore(tx, manifest, found[manifest.id], absent, manifest.id in before, mirrored)
        leftovers = [(each, history) for each, history in found.items() if history.freed]
        blobs.condemn(tx, [name for pair in leftovers for name in _leftovers(*pair)])
        runs.set_retention(tx, None, False)
        audit.add(tx, "rebuild", None, "retention is off until a policy is set")
        count = len(runs.find(tx, None))
    vault.forget()
    vault.publish()

    states = [found[each.id] for each in manifests if each.label.file is None]
    trashed = sum(history.trashed for history in states)
    lost = [] if own and header.generation >= seen else _ONLY_IN_THE_CATALOG
    since = " since the backup" if own and header.generation else ""
    return RebuildReport(
        count, len(states) - trashed, trashed, problems, [each + since for each in lost]
    )


def _may_be_mirrored(vault: Vault, header: schema.Header) -> bool:
    """Whether MLflow must be asked about checkpoints that the catalog had not heard of."""
    uri = vault.mlflow_from(header.mlflow)
    own_file = vault.folder and uri == f"sqlite:///{vault.folder / MLFLOW_FILE}"
    return (vault.folder / MLFLOW_FILE).exists() if vault.folder and own_file else uri is not None


def _manifests(store: Store, found: dict[str, History]) -> tuple[list[Manifest], list[str]]:
    """Those with a commit marker and no tombstone, in commit order."""
    manifests, problems = [], []
    for checkpoint_id, history in sorted(found.items(), key=lambda item: item[1].generation):
        if history.rank is not None and not history.freed:
            try:
                manifests.append(read_manifest(store, checkpoint_id))
            except CorruptError as error:
                problems.append(f"checkpoint {checkpoint_id} cannot be recovered: {error}")
    return manifests, problems


def _name(manifest: Manifest) -> str:
    return f"{manifest.label.project}/{manifest.label.run}@{manifest.label.step}"


def _leftovers(checkpoint_id: str, history: History) -> list[str]:
    """What a collector that was killed did not get to unlink."""
    names = [mark.name for mark in history.marks if mark.event != marks.FREED]
    return [layout.manifest(checkpoint_id), *names] if names else []


def _restore(
    tx: Tx, manifest: Manifest, history: History, absent: set[str], known: bool, mirrored: bool
) -> None:
    label, ids = manifest.label, [manifest.id]
    if not known:
        target = Target(label.project, label.run)
        if not (found := runs.find(tx, target)):
            found = [runs.create(tx, target, label.config, manifest.created)]
            runs.add_attempt(tx, found[0].id, layout.new_id(), label.config, {})
            messages.started(tx, found[0].id)
            messages.leave(tx, found[0].id, "ended", status="finished")
        if label.file is None:
            runs.update(tx, found[0].id, config=label.config, signature=label.signature)
            messages.leave(tx, found[0].id, "checkpoint", manifest.id)
        checkpoints.insert(tx, manifest, found[0].id, history.rank or 0, history.generation)
    if mirrored and label.file is None:
        recovery.doubt_mlflow(tx, manifest.id)
    held = [blob for blob in manifest.blobs if not (blob.optimizer and history.shed)]
    checkpoints.refer(tx, replace(manifest, blobs=[b for b in held if b.id not in absent]))
    checkpoints.update(tx, ids, pinned=history.pinned, trashed=False, slimmed=history.shed)
    marks.insert(tx, history.marks, written=True)
    reason = [(manifest.id, "in the trash before the rebuild")]
    if history.slimmed and not history.shed:
        trash.insert(tx, "optimizer", reason, routine=False)
    if history.trashed:
        trash.insert(tx, "checkpoint", reason, routine=False)
