"""Connections, transactions and the gate, on SQLite and PostgreSQL."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, OperationalError

from tensorkeep.catalog import postgres, tables
from tensorkeep.errors import CorruptError, InvalidInputError, UnavailableError
from tensorkeep.settings import without_secrets

T = TypeVar("T")
Mode = Literal["read", "write", "gate"]

_BUSY_SECONDS = 120
_RETRY_SECONDS = 120
_BATCH = 900

# SQLite keeps its table of file locks in process memory. A child forked during a transaction
# would inherit a lock that nobody releases, so a fork waits for the transaction to end.
_sqlite_lock = threading.RLock()


def _after_fork_in_child() -> None:
    global _sqlite_lock
    _sqlite_lock = threading.RLock()


os.register_at_fork(
    before=lambda: _sqlite_lock.acquire(),
    after_in_parent=lambda: _sqlite_lock.release(),
    after_in_child=_after_fork_in_child,
)


class DisconnectedError(UnavailableError):
    """The database server went away. Whether a commit in flight took effect is unknown."""


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Slices that fit one IN clause."""
    whole = list(items)
    return (whole[start : start + _BATCH] for start in range(0, len(whole), _BATCH))


class Tx:
    """A transaction. Layers above the catalog only pass it on."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.sqlite = connection.dialect.name == "sqlite"
        self.advanced: int | None = None

    @cached_property
    def now(self) -> float:
        """The database's clock."""
        if self.sqlite:
            return time.time()
        return float(self.scalar(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))))

    def advance(self) -> int:
        """Make this a change that the store must hear of, and return its generation."""
        if self.advanced is None:
            column = tables.registry.c.generation
            self.execute(tables.registry.update().values(generation=column + 1))
            self.advanced = int(self.scalar(sa.select(column)))
        return self.advanced

    def execute(self, statement: sa.Executable) -> int:
        """The number of rows changed."""
        return self.connection.execute(statement).rowcount

    def many(self, statement: sa.Executable, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self.connection.execute(statement, rows)

    def rows(self, statement: sa.Executable) -> Sequence[Any]:
        return self.connection.execute(statement).all()

    def first(self, statement: sa.Executable) -> Any:
        return self.connection.execute(statement).first()

    def scalar(self, statement: sa.Executable) -> Any:
        return self.connection.execute(statement).scalar()

    def scalars(self, statement: sa.Executable) -> list[Any]:
        return list(self.connection.execute(statement).scalars())

    def upsert(self, table: sa.Table) -> Any:
        """An INSERT that takes `on_conflict_do_update` and `on_conflict_do_nothing`."""
        return import_module(f"sqlalchemy.dialects.{self.connection.dialect.name}").insert(table)


class Database:
    def __init__(self, location: Path | str) -> None:
        """`location` is a SQLite file or a PostgreSQL URL. Nothing is opened yet."""
        self.path = location if isinstance(location, Path) else None
        self.label = without_secrets(str(location))
        self._reached = False
        self._engine = (
            _sqlite(location) if isinstance(location, Path) else postgres.engine(location)
        )

    def touch(self) -> None:
        """Make the SQLite file, empty, if there is none."""
        # Closing any descriptor of a file drops all of the process's locks on it.
        with _sqlite_lock:
            if self.path:
                self.path.touch()

    def read(self) -> AbstractContextManager[Tx]:
        """One consistent view."""
        return self._transaction("read")

    def write(self) -> AbstractContextManager[Tx]:
        """For what adds and drops no reference: metrics, heartbeats and renewals."""
        return self._transaction("write")

    def gate(self) -> AbstractContextManager[Tx]:
        """One at a time across all processes. No store I/O may happen inside it."""
        return self._transaction("gate")

    def retried(self, action: Callable[[], T]) -> T:
        """Ride out a restart of the server. `action` must be safe to repeat after it committed."""
        deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.1
        while True:
            try:
                return action()
            except DisconnectedError:
                if not self._reached or time.monotonic() > deadline:
                    raise
                time.sleep(pause)
                pause = min(pause * 2, 2)

    @contextmanager
    def _transaction(self, mode: Mode) -> Iterator[Tx]:
        try:
            with _sqlite_lock if self.path else nullcontext(), self._engine.connect() as connection:
                self._reached = True
                self._begin(connection, mode)
                yield Tx(connection)
                connection.commit()
        except IntegrityError:
            raise
        except DBAPIError as error:
            raise self._explain(error) from None

    def _begin(self, connection: sa.Connection, mode: Mode) -> None:
        if self.path:
            # In KiB, and taken only as needed. The default holds no large catalog's indexes.
            connection.exec_driver_sql("PRAGMA cache_size=-262144")
            if mode != "read":
                # EXTRA also syncs the folder after the journal is deleted, which is the commit.
                for pragma in ("synchronous=EXTRA", "fullfsync=ON", "foreign_keys=ON"):
                    connection.exec_driver_sql(f"PRAGMA {pragma}")
            connection.exec_driver_sql("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        else:
            postgres.begin(connection, mode)

    def _explain(self, error: DBAPIError) -> Exception:
        cause = " ".join(without_secrets(str(error.orig)).split()).rstrip(".")
        if getattr(error.orig, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            return CorruptError(
                f"The catalog {self.label} is damaged ({cause}). Move that file aside, then "
                "restore a backup or not, and run `tensorkeep rebuild`."
            )
        if self.path:
            return UnavailableError(
                f"Cannot use the catalog {self.label}: {cause}. "
                "Check the disk's free space and the folder's permissions, then try again."
            )
        if isinstance(error, DataError):
            return InvalidInputError(f"The catalog cannot hold a value that was given: {cause}.")
        passing = error.connection_invalidated or isinstance(error, OperationalError)
        return (DisconnectedError if passing else UnavailableError)(
            f"Cannot use the catalog {self.label}: {cause}. "
            "Check the URL, the account's rights and that the server is running."
        )


def _sqlite(path: Path) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        # mode=rw never creates the file, and falls back to reading in a read-only folder.
        return sqlite3.connect(
            f"{path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_SECONDS, isolation_level=None
        )

    # No pool: a connection that stayed open would not notice the file being replaced.
    return sa.create_engine(
        "sqlite://", creator=connect, poolclass=sa.NullPool, hide_parameters=True
    )
