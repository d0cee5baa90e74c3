"""A catalog and its store, opened together. The store vouches for the catalog."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal, TypeVar

from tensorkeep.catalog import marks, runs, schema
from tensorkeep.catalog.database import Database, Tx
from tensorkeep.errors import ConflictError, CorruptError, InvalidInputError, NotFoundError
from tensorkeep.settings import FORMAT, without_secrets
from tensorkeep.store import layout
from tensorkeep.store.base import MissingFileError, Store
from tensorkeep.store.folder import explained, make_directory
from tensorkeep.store.manifest import newer_format
from tensorkeep.store.opening import canonical, open_store
from tensorkeep.vault.sqlite_uris import anchored, of_sqlite, sqlite_file

T = TypeVar("T")
CATALOG_FILE = "catalog.db"
MLFLOW_FILE = "mlflow.db"


def identity(store: Store) -> str | None:
    """The id of the registry that the store belongs to; None if it is not a store yet."""
    try:
        fields = json.loads(store.get(layout.IDENTITY))
        if fields["format"] > FORMAT:
            raise newer_format(f"The store {store.url}", fields["format"])
        return str(fields["registry"])
    except MissingFileError:
        return None
    except (KeyError, TypeError, ValueError):
        raise CorruptError(
            f"{layout.IDENTITY} in {store.url} is damaged. `tensorkeep rebuild` writes it again."
        ) from None


def claim(store: Store, registry_id: str) -> None:
    store.put(layout.IDENTITY, json.dumps({"format": FORMAT, "registry": registry_id}).encode())


def heads(store: Store) -> list[int]:
    """The highest is the last generation of the catalog that the store has seen."""
    found = (layout.generation_of(name) for name, _ in store.list(layout.HEADS))
    return sorted(generation for generation in found if generation is not None)


class Vault:
    def __init__(
        self, url: str, store: str | None = None, mlflow: str | Literal[False] | None = None
    ) -> None:
        """Touches nothing. `url` is an absolute folder or a PostgreSQL URL."""
        self.url = url
        self.label = without_secrets(url)
        self.folder = None if "://" in url else Path(url)
        self.database = Database(self.folder / CATALOG_FILE if self.folder else url)
        self._own_store = canonical(str(self.folder / "store")) if self.folder else None
        self._given_store = canonical(store) if store else None
        self._given_mlflow = mlflow and anchored(mlflow)
        self._store: Store | None = None
        self._written: frozenset[layout.Mark] = frozenset()
        """Marks that are in the store. The next change tells the catalog, which saves a commit."""
        self._publishing = {os.getpid(): threading.Lock()}

    @property
    def store(self) -> Store:
        return self._store or self.open()

    def open(self, *, create: bool = False) -> Store:
        """Raises NotFoundError if there is no registry, unless it is to `create` one."""
        if self._store is None:
            found = schema.revision(self.database) or self._missing(create)
            schema.check_current(self.database, found)
            with self.database.read() as tx:
                store = self.find_store(schema.header(tx))
            self._store = store
        return self._store

    def find_store(self, header: schema.Header | None) -> Store:
        url = (header.store or self._own_store) if header else self._given_store or self._own_store
        if url is None:
            raise InvalidInputError(
                f"The registry {self.label} needs a store for its bytes. Give one, as in "
                "`tensorkeep init --store s3://bucket/prefix` or Registry(url, store=…)."
            )
        if self._given_store not in (None, url):
            raise ConflictError(
                f"The registry {self.label} keeps its bytes in {url}, not in {self._given_store}. "
                "Leave the store out; if it has moved, run `tensorkeep rebuild --store NEW`."
            )
        return open_store(url)

    def _missing(self, create: bool) -> str:
        has_store = self._given_store or self._own_store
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
    def store_given(self) -> bool:
        return self._given_store is not None

    @property
    def store_setting(self) -> str | None:
        """The store that was given, as the catalog remembers it."""
        return None if self._given_store == self._own_store else self._given_store

    def read(self) -> AbstractContextManager[Tx]:
        self.open()
        return self.database.read()

    def query(self, ask: Callable[[Tx], T]) -> T:
        """A read that rides out a restart of the database."""

        def attempt() -> T:
            with self.read() as tx:
                return ask(tx)

        return self.database.retried(attempt)

    def changed(self, change: Callable[[Tx], T]) -> T:
        """A change that rides out a restart. It must be safe to repeat after it committed."""

        def attempt() -> T:
            with self.change() as tx:
                return change(tx)

        return self.database.retried(attempt)

    @contextmanager
    def change(self) -> Iterator[Tx]:
        """Pass the gate, if the store vouches for the catalog; then tell the store."""
        store = self.store
        owner, seen = identity(store), max(heads(store), default=0)
        if owner is None:
            owner = self._adopt(store)
        written = self._written
        with self.database.gate() as tx:
            header = schema.header(tx)
            self._check_vouched(header, owner, seen)
            marks.set_written(tx, written)
            # What a killed process, or a lost connection, left unsaid may be acknowledged now.
            behind = header.generation > seen or marks.any_unwritten(tx)
            yield tx
        self._written -= written
        if tx.advanced or behind:
            self.publish()

    def check_vouched(self) -> None:
        """Raise ConflictError where `change` would, without writing anything."""
        owner, seen = identity(self.store), max(heads(self.store), default=0)
        header = self.query(schema.header)
        if owner is None and (header.generation or seen):
            raise self._not_the_store()
        self._check_vouched(header, owner or header.id, seen)

    def _check_vouched(self, header: schema.Header, owner: str, seen: int) -> None:
        if header.id != owner or header.generation < seen:
            state = "is older than" if header.id == owner else "does not belong to"
            raise ConflictError(
                f"The catalog {self.database.label} {state} the store {self.store.url}, so it is "
                "read-only. `tensorkeep rebuild` brings it up to date."
            )

    def _adopt(self, store: Store) -> str:
        header = self.query(schema.header)
        if header.generation == 0 and not heads(store):
            claim(store, header.id)
        owner = identity(store)
        if owner is None:
            raise self._not_the_store()
        return owner

    def _not_the_store(self) -> ConflictError:
        return ConflictError(
            f"{self.store.url} is not this registry's store: it has no {layout.IDENTITY}. Mount or "
            "restore the store; if only that file was lost, run `tensorkeep rebuild`."
        )

    def publish(self) -> None:
        """Write the store's head, and the marks that it is owed."""
        with self._publishing.setdefault(os.getpid(), threading.Lock()):
            header, owed = self.query(lambda tx: (schema.header(tx), marks.unwritten(tx)))
            # The head first: a backup that knows nothing of these marks must already be refused.
            if header.generation not in (before := heads(self.store)):
                self.store.put(layout.head(header.generation), b"")
            for mark in owed:
                if mark not in self._written:
                    self.store.put(mark.name, b"")
            self._written = frozenset(owed)
            for generation in before:
                if generation < header.generation:
                    self.store.delete(layout.head(generation))

    def forget(self) -> None:
        """Look at the catalog afresh from here on."""
        self._store, self._written = None, frozenset()

    @property
    def mlflow_uri(self) -> str | None:
        """Where runs are mirrored to; None for nowhere."""
        return None if self._given_mlflow is False else self.known_mlflow_uri

    @property
    def known_mlflow_uri(self) -> str | None:
        """The MLflow that may know of checkpoints, even while mirroring is switched off."""
        try:
            return self.mlflow_from(self.query(schema.header).mlflow)
        except NotFoundError:
            return self.mlflow_from(None)

    def mlflow_from(self, remembered: str | None) -> str | None:
        setting = self._given_mlflow or remembered or self._default_mlflow()
        if setting == schema.MLFLOW_EMBEDDED and self.folder:
            return of_sqlite(self.folder / MLFLOW_FILE)
        return None if setting == schema.MLFLOW_OFF else setting

    def _default_mlflow(self) -> str | None:
        if self._given_mlflow is False:
            return schema.MLFLOW_OFF
        embedded = schema.MLFLOW_EMBEDDED if self.folder else None
        return anchored(os.environ.get("MLFLOW_TRACKING_URI", "")) or embedded

    def remember_mlflow(self, tx: Tx, *, moved: bool = False) -> None:
        """Settle on one MLflow: retention must ask the one that the checkpoints are known to."""
        remembered = schema.header(tx).mlflow
        wanted = self._given_mlflow or remembered or self._default_mlflow()
        if self.folder and sqlite_file(wanted) == self.folder / MLFLOW_FILE:
            wanted = schema.MLFLOW_EMBEDDED
        if moved and self._given_mlflow is False:
            wanted = schema.MLFLOW_OFF
        if wanted == remembered:
            return
        if remembered and not moved and runs.any_mirrored(tx):
            raise ConflictError(
                f"The registry {self.label} is mirrored to another MLflow "
                f"({without_secrets(remembered)}). Leave `mlflow` out; if that server has a new "
                "address, run `tensorkeep init --mlflow URI`."
            )
        schema.update(tx, mlflow=wanted)
