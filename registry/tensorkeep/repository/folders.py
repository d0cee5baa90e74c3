"""Which store belongs to a folder registry, even after the folder was moved or copied."""

import os
from contextlib import suppress
from pathlib import Path

from tensorkeep.catalog import schema, upgrade
from tensorkeep.catalog.database import Database
from tensorkeep.errors import ConflictError, TensorkeepError
from tensorkeep.repository.identity import Identity, heads, identity
from tensorkeep.store.base import Store
from tensorkeep.store.urls import canonical, open_store

CATALOG_FILE = "catalog.db"


def own_store(folder: Path) -> str:
    return canonical(str(folder / "store"))


def setting(folder: Path, url: str) -> str | None:
    """How the catalog remembers a store. One inside the folder is relative, and moves with it."""
    if url == own_store(folder):
        return None
    return str(Path(url).relative_to(folder.resolve())) if _is_inside(folder, url) else url


def store_of(folder: Path, header: schema.Header) -> str:
    if header.store is None:
        return own_store(folder)
    if "://" in header.store:
        return header.store
    if not Path(header.store).is_absolute():
        return canonical(str(folder / header.store))
    return _carried_along(folder, Path(header.store), header) or header.store


def _carried_along(folder: Path, named: Path, header: schema.Header) -> str | None:
    """The store's place in this folder, if it has moved here with the folder.

    The first release named a store inside the folder by its absolute path.
    """
    if _is_inside(folder, str(named)):
        return None
    for former in (named, *named.parents):
        store = open_store(canonical(str(folder / named.relative_to(former))))
        with suppress(TensorkeepError):
            owner = identity(store)
            # A copy left here when the store moved out of the folder lags behind the catalog.
            if (
                owner
                and owner.registry == header.id
                and (_has_catalog(former) or max(heads(store), default=0) >= header.generation)
            ):
                return store.url
    return None


def stamp(folder: Path | None, store: Store, registry_id: str) -> Identity:
    """The identity that a store has while this registry writes to it."""
    outside = folder and not _is_inside(folder, store.url)
    return Identity(registry_id, folder.resolve() if folder and outside else None)


def check_not_a_copy(folder: Path | None, store: Store, owner: Identity | None) -> None:
    """Raise ConflictError if another folder registry uses this store.

    Two catalogs of one store would each delete what only the other needs.
    """
    if folder is None or _is_inside(folder, store.url):
        return
    last = owner.folder if owner else None
    around = () if "://" in store.url else (Path(store.url), *Path(store.url).parents)
    for other in (last,) if last else around:
        is_another = _has_catalog(other) and not (folder.exists() and other.samefile(folder))
        if is_another and _uses(other, store):
            raise ConflictError(
                f"The store {store.url} belongs to the registry {other}, so {folder}, which looks "
                f"like a copy, is read-only. To give it a store of its own, copy the store and run "
                "`tensorkeep rebuild --store COPY`. If it is to take the other's place, move the "
                f"other's {CATALOG_FILE} aside."
            )


def _is_inside(folder: Path, url: str) -> bool:
    return Path(url).is_relative_to(folder.resolve())


def _has_catalog(folder: Path) -> bool:
    return os.path.exists(folder / CATALOG_FILE)  # noqa: PTH110 (Path raises if it is forbidden)


def _uses(folder: Path, store: Store) -> bool:
    database = Database(folder / CATALOG_FILE)
    if schema.revision(database) is None:
        return False
    upgrade.read_from_copy(database)
    return store_of(folder, database.run(database.read, schema.header)) == store.url
