"""Where a registry's catalog and store are, and opening or creating them."""

from pathlib import Path

from tensorkeep.catalog import schema, upgrade
from tensorkeep.catalog.database import Database, Tx
from tensorkeep.errors import ConflictError, InvalidInputError, NotFoundError
from tensorkeep.repository import folders
from tensorkeep.repository.identity import identity
from tensorkeep.settings import without_secrets
from tensorkeep.store.base import Store
from tensorkeep.store.folder import explained, make_directory
from tensorkeep.store.urls import canonical, open_store


class Location:
    """A registry's URL, catalog and store. Nothing is touched before `open`."""

    def __init__(self, url: str, store: str | None) -> None:
        self.url = url
        self.label = without_secrets(url)
        self.folder = None if "://" in url else Path(url)
        self.database = Database(self.folder / folders.CATALOG_FILE if self.folder else url)
        self.given_store = canonical(store) if store else None
        self._own_store = folders.own_store(self.folder) if self.folder else None
        self._store: Store | None = None
        self._store_names: tuple[str | None, str | None] = None, None
        """What the catalog called the store when that was opened, and what it should call it."""

    def header(self) -> schema.Header:
        return self.database.run(self.database.read, schema.header)

    def open(self, *, create: bool = False) -> Store:
        """Return the store. Raises NotFoundError if there is no registry, unless to `create` it."""
        if self._store is None:
            found = schema.revision(self.database) or self._missing(create)
            upgrade.make_usable(self.database, found)
            header = self.header()
            store = self.find_store(header)
            self._store_names = header.store, self._setting(store.url)
            self._store = store
        return self._store

    def store_named_by(self, header: schema.Header) -> str | None:
        return folders.store_of(self.folder, header) if self.folder else header.store

    def find_store(self, header: schema.Header | None) -> Store:
        url = self.store_named_by(header) if header else self.given_store or self._own_store
        if url is None:
            raise InvalidInputError(
                f"The registry {self.label} needs a store for its bytes. Give one, as in "
                "`tensorkeep init --store s3://bucket/prefix` or Registry(url, store=…)."
            )
        if self.given_store not in (None, url):
            raise ConflictError(
                f"The registry {self.label} keeps its bytes in {url}, not in {self.given_store}. "
                "Leave the store out; if it has moved, run `tensorkeep rebuild --store NEW`."
            )
        return open_store(url)

    def _missing(self, create: bool) -> str:
        """With no catalog: create one and return its revision, or raise an error that says why."""
        has_store = self.given_store or self._own_store
        store = self.find_store(None) if create or has_store else None
        if self.folder and self.folder.is_file():
            raise InvalidInputError(f"{self.folder} is a file. A registry is a folder.")
        used = store is not None and identity(store) is not None
        # A store is claimed after its catalog is made, so look again: a creator may have won.
        if found := schema.revision(self.database):
            return found
        if store and used:
            raise ConflictError(
                f"The store {store.url} belongs to a registry, but {self.database.label} holds no "
                "catalog. If the catalog was lost, `tensorkeep rebuild` makes it again."
            )
        if not create:
            raise NotFoundError(
                f"No registry at {self.label}. Name yours with --url or $TENSORKEEP_URL; the first "
                "start_run, `tensorkeep init` or `tensorkeep import` makes one."
            )
        self.create_catalog()
        return schema.revision(self.database) or ""

    def create_catalog(self) -> None:
        if path := self.database.path:
            with explained("create", path):
                make_directory(path.parent)
                self.database.touch()
        schema.migrate(self.database, store=self.store_setting)

    @property
    def store_setting(self) -> str | None:
        """The store that was given, as the catalog remembers it."""
        return self.given_store and self._setting(self.given_store)

    def _setting(self, url: str) -> str | None:
        return folders.setting(self.folder, url) if self.folder else url

    def note_move(self, tx: Tx, header: schema.Header) -> None:
        """Raise if the catalog names another store. If the folder has moved, correct the path."""
        url, setting = self.open().url, self._store_names[1]
        if header.store not in (*self._store_names, url):
            raise ConflictError(
                f"The registry {self.label} has moved to another store since this process opened "
                f"{url}. Start the process again."
            )
        # Once a store has been found in the folder, the catalog stops naming its former place.
        if header.store not in (url, setting):
            schema.update(tx, store=setting)

    def forget(self) -> None:
        self._store = self.database.stand_in = None
