"""Bringing a lost, foreign or outdated catalog in line with the store."""

from collections.abc import Iterable
from contextlib import suppress

from tensorkeep.catalog import audit, blobs, jobs, marks, runs, schema
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.maintenance.reinstate import changed_meanwhile, reinstate
from tensorkeep.maintenance.scan import scan, stored_marks
from tensorkeep.records import RebuildReport
from tensorkeep.store import layout
from tensorkeep.store.base import Store
from tensorkeep.vault.sqlite_uris import sqlite_file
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
        remembered = list(blobs.find(tx, blobs.all_ids(tx)).values()) if own else []
        marked = marks.every(tx) if own else []
        going = {*blobs.condemned_files(tx), *jobs.dead(tx)} if own else set()
    seen = max(heads(store), default=0)
    # A head beyond the catalog makes every other process read-only until this one has finished.
    fence = max(seen, header.generation) + 1
    store.put(layout.head(fence), b"")
    _write_missing(store, marked)
    if owner is None:
        claim(store, header.id)
    found = scan(store, remembered, going)
    mirrored = _may_be_mirrored(vault, header)
    last = max((m.generation for each in found.histories.values() for m in each.marks), default=0)

    with vault.database.gate() as tx:
        if schema.header(tx).generation != header.generation:
            raise changed_meanwhile()
        schema.update(tx, id=owner or header.id, generation=max(fence, last))
        if vault.store_given:
            schema.update(tx, store=vault.store_setting)
        tx.advance()
        problems = reinstate(tx, found, own=own, mirrored=mirrored)
        runs.set_retention(tx, None, False)
        audit.add(tx, "rebuild", None, "retention is off until a policy is set")
        count = len(runs.find(tx, None))
    vault.forget()
    vault.publish()

    states = [found.histories[each.id] for each in found.manifests if each.label.file is None]
    trashed = sum(history.trashed for history in states)
    lost = [] if own and header.generation >= seen else _ONLY_IN_THE_CATALOG
    since = " since the backup" if own and header.generation else ""
    return RebuildReport(
        count, len(states) - trashed, trashed, problems, [each + since for each in lost]
    )


def _write_missing(store: Store, marked: Iterable[layout.Mark]) -> None:
    """The catalog's marks count too: a copy of a store may have left out its empty files."""
    present = stored_marks(store)
    freed = {mark.checkpoint for mark in present if mark.event == marks.FREED}
    for mark in marked:
        if mark in present or mark.checkpoint in freed:
            continue
        if mark.event == marks.FREED or store.size(layout.manifest(mark.checkpoint)) is not None:
            store.put(mark.name, b"")


def _may_be_mirrored(vault: Vault, header: schema.Header) -> bool:
    """Whether MLflow must be asked about checkpoints that the catalog had not heard of."""
    uri = vault.mlflow_from(header.mlflow)
    if vault.folder and sqlite_file(uri) == vault.folder / MLFLOW_FILE:
        return (vault.folder / MLFLOW_FILE).exists()
    return uri is not None
