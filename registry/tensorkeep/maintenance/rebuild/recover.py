"""Bringing a lost, foreign or outdated catalog in line with the store."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from tensorkeep.catalog import audit, blobs, checkpoints, jobs, marks, runs, schema, upgrade
from tensorkeep.errors import ConflictError, CorruptError, NotFoundError, UnavailableError
from tensorkeep.maintenance.rebuild.reinstate import changed_meanwhile, reinstate
from tensorkeep.maintenance.rebuild.scan import scan, stored_marks
from tensorkeep.records import RebuildReport
from tensorkeep.repository import folders
from tensorkeep.repository.identity import Identity, claim, heads, identity
from tensorkeep.repository.repository import Repository
from tensorkeep.store import layout
from tensorkeep.store.base import Store
from tensorkeep.store.urls import open_store

_ONLY_IN_THE_CATALOG = [
    "logged metrics",
    "evaluation results",
    "retention policies",
    "runs' status, environments and links to MLflow",
    "runs that saved nothing",
    "the audit log",
    "tokens",
]


def _open(repo: Repository) -> tuple[Store, str | None]:
    """The store and its registry's id, with a catalog made if there is none."""
    repo.location.forget()
    found = schema.revision(repo.database)
    header = None
    if found:
        upgrade.make_usable(repo.database, found)
        header = repo.location.header()
    store = repo.location.find_store(None if repo.location.given_store else header)
    owner = None
    with suppress(CorruptError):
        owner = identity(store)
    if owner is None and not heads(store):
        raise NotFoundError(
            f"{store.url} holds no store to rebuild from. Mount it, or name it with --store."
        )
    folders.check_not_a_copy(repo.location.folder, store, owner)
    if header:
        _check_related(repo, header, store, owner)
    repo.location.create_catalog()
    return store, owner.registry if owner else None


def _check_related(
    repo: Repository, header: schema.Header, store: Store, owner: Identity | None
) -> None:
    """Refuse a store that is not this catalog's: a rebuild drops the checkpoints that it lacks."""
    with repo.database.read() as tx:
        used, known = bool(runs.find(tx, None, with_trash=True)), checkpoints.all_ids(tx).keys()
    stored = set(map(layout.job_of, (name for name, _ in store.list(layout.MANIFESTS))))
    lacking = known - stored - {mark.checkpoint for mark in stored_marks(store)[0]}
    if (used and owner.registry != header.id) if owner else (known and lacking == known):
        raise ConflictError(
            f"The store {store.url} is another registry's, and {repo.location.label} has runs of "
            "its own, so nothing was changed. Check --store, and what is mounted there. To recover "
            "that other registry, rebuild it in a new folder or an empty database."
            if repo.location.given_store
            else f"The catalog {repo.database.label} has runs of its own, and the store "
            f"{store.url} is another registry's, so nothing was changed. Mount the right store; "
            "or, if the catalog is the wrong one, set it aside and run `tensorkeep rebuild`."
        )
    present = repo.location.store_named_by(header)
    if present and present != store.url and lacking:
        # If the present store cannot be reached, turning to its backup is allowed.
        with suppress(UnavailableError):
            if any(open_store(present).size(layout.manifest(each)) for each in lacking):
                raise ConflictError(
                    f"The store {store.url} lacks checkpoints that the present one, {present}, "
                    "has, so nothing was changed. Copy the store again while nothing writes to "
                    "it; or, to give those checkpoints up, move the present one aside."
                )


def rebuild(repo: Repository, may_be_mirrored: Callable[[schema.Header], bool]) -> RebuildReport:
    """Make the catalog say what the store holds, and turn retention off."""
    store, owner = _open(repo)
    with repo.database.gate() as tx:
        header = schema.header(tx)
        own = header.id == (owner or header.id)
        remembered = list(blobs.find(tx, blobs.all_ids(tx)).values()) if own else []
        marked, owed = (marks.every(tx), marks.owed_manifests(tx)) if own else ([], {})
        going = {*blobs.condemned_files(tx), *jobs.dead(tx)} if own else set()
    seen = max(heads(store), default=0)
    # A head beyond the catalog makes every other process read-only until this one has finished.
    fence = max(seen, header.generation) + 1
    store.put(layout.head(fence), b"")
    _write_missing(store, marked, owed)
    if owner is None:
        claim(store, folders.stamp(repo.location.folder, store, header.id))
    found = scan(store, remembered, going)
    mirrored = may_be_mirrored(header)
    last = max((m.generation for each in found.histories.values() for m in each.marks), default=0)

    with repo.database.gate() as tx:
        if schema.header(tx).generation != header.generation:
            raise changed_meanwhile()
        schema.update(tx, id=owner or header.id, generation=max(fence, last))
        if repo.location.given_store:
            schema.update(tx, store=repo.location.store_setting)
        tx.advance()
        problems = reinstate(tx, found, own=own, mirrored=mirrored)
        runs.set_retention(tx, None, False)
        audit.add(tx, "rebuild", None, "retention is off until a policy is set")
        count = len(runs.find(tx, None))
    repo.forget()
    repo.publish()

    states = [found.histories[each.id] for each in found.manifests if each.label.file is None]
    trashed = sum(history.trashed for history in states)
    lost = [] if own and header.generation >= seen else _ONLY_IN_THE_CATALOG
    since = " since the backup" if own and header.generation else ""
    return RebuildReport(
        count, len(states) - trashed, trashed, problems, [each + since for each in lost]
    )


def _write_missing(store: Store, marked: Iterable[layout.Mark], owed: dict[str, bytes]) -> None:
    """Write the marks that only the catalog has: a copy of a store may lack its empty files."""
    present, _ = stored_marks(store)
    freed = {mark.checkpoint for mark in present if mark.event == marks.FREED}
    for mark in sorted(marked):
        if mark in present or mark.checkpoint in freed:
            continue
        content, manifest = owed.pop(mark.checkpoint, None), layout.manifest(mark.checkpoint)
        if content or mark.event == marks.FREED or store.size(manifest) is not None:
            Repository.put_mark(store, mark, content)
