"""Whether a store vouches for a catalog: it is that catalog's own, and has seen no later one."""

from tensorkeep.catalog.schema import Header
from tensorkeep.errors import ConflictError
from tensorkeep.repository import folders
from tensorkeep.repository.identity import Identity, claim, heads, identity
from tensorkeep.repository.location import Location
from tensorkeep.store import layout
from tensorkeep.store.base import Store


def _ask(location: Location) -> tuple[Store, Identity | None, int]:
    """The store, its identity and its head. Raises if the registry is a copy of another."""
    store = location.open()
    owner, seen = identity(store), max(heads(store), default=0)
    folders.check_not_a_copy(location.folder, store, owner)
    return store, owner, seen


def owner_and_head(location: Location) -> tuple[str, int]:
    """The store's registry id and head, for `check`. A store that is still new is claimed."""
    store, owner, seen = _ask(location)
    if owner is None:
        header = location.header()
        if header.generation == 0 and not heads(store):
            claim(store, folders.stamp(location.folder, store, header.id))
        if (owner := identity(store)) is None:
            raise _not_the_store(store)
    elif owner != (stamp := folders.stamp(location.folder, store, owner.registry)):
        check_now(location)
        # A write is refused while an earlier release is at work, which a new format would stop.
        location.database.run(location.database.write, lambda tx: None)
        claim(store, stamp)
    return owner.registry, seen


def check_now(location: Location) -> None:
    """Like `owner_and_head` and `check` together, but it writes nothing."""
    store, owner, seen = _ask(location)
    header = location.header()
    if owner is None and (header.generation or seen):
        raise _not_the_store(store)
    check(location, header, owner.registry if owner else header.id, seen)


def check(location: Location, header: Header, owner: str, seen: int) -> None:
    """Raise ConflictError unless the catalog is that of `owner`, and as new as the head `seen`."""
    catalog, store = location.database.label, location.open().url
    if header.id != owner:
        raise ConflictError(
            f"The catalog {catalog} does not belong to the store {store}, "
            "so it is read-only. Mount the right store; or, if the catalog is the wrong one, "
            "set it aside and run `tensorkeep rebuild`."
        )
    if header.generation < seen:
        raise ConflictError(
            f"The catalog {catalog} is older than the store {store}, so "
            "it is read-only. `tensorkeep rebuild` brings it up to date."
        )


def _not_the_store(store: Store) -> ConflictError:
    return ConflictError(
        f"{store.url} is not this registry's store: it has no {layout.IDENTITY}. Mount or "
        "restore the store; if only that file was lost, run `tensorkeep rebuild`."
    )
