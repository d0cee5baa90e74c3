"""Connections, transactions and the gate, on SQLite and PostgreSQL."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError as IntegrityError, OperationalError

from tensorkeep.catalog import postgres, tables
from tensorkeep.errors import CorruptError, InvalidInputError, UnavailableError
from tensorkeep.settings import Actor, this_actor, without_secrets
from tensorkeep.signals import Until, postpone_during_forks, postponed
from tensorkeep.tasks import check_abandoned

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
postpone_during_forks()


class DisconnectedError(UnavailableError):
    """The database server went away. Whether a commit in flight took effect is unknown."""


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Slices that fit one IN clause."""
    whole = list(items)
    return (whole[start : start + _BATCH] for start in range(0, len(whole), _BATCH))


class Tx:
    """A transaction. Layers above the catalog only pass it on."""

    def __init__(self, connection: sa.Connection, label: str) -> None:
        self.connection, self.label = connection, label
        self.sqlite = connection.dialect.name == "sqlite"
        self.advanced: int | None = None
        self.messaged: set[int] = set()
        """The runs that it has left messages for, in MLflow's outbox."""

    @cached_property
    def actor(self) -> Actor:
        """This process, unless the repository has set another."""
        return this_actor()

    @cached_property
    def now(self) -> float:
        """The database's clock."""
        if self.sqlite:
            return time.time()
        return float(self.scalar(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))))

    def limit_waits(self) -> None:
        """Make a `write` transaction on PostgreSQL wait for rows no longer than one in the gate."""
        postgres.set_limits(self.connection, waits=True)

    def take_gate(self) -> None:
        """Make a `write` transaction on PostgreSQL one in the gate, from here to its end."""
        postgres.take_gate(self.connection)
        vars(self).pop("now", None)

    def advance(self) -> int:
        """Raise the catalog's generation, once per transaction, and return it.

        The store learns of it after the commit, and then refuses any backup from before.
        """
        if self.advanced is None:
            column = tables.registry.c.generation
            self.execute(tables.registry.update().values(generation=column + 1))
            self.advanced = int(self.scalar(sa.select(column)))
        return self.advanced

    def execute(self, statement: sa.Executable) -> int:
        """Returns the number of rows changed."""
        return self.connection.execute(statement).rowcount

    def many(self, statement: sa.Executable, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self.connection.execute(statement, rows)

    def bulk(self, insert: Any, rows: Sequence[dict[str, Any]]) -> None:
        """Like `many`, for thousands of whole rows. They hold no `Typed`, and no key twice."""
        if self.sqlite or not rows:
            self.many(insert, rows)
        else:
            self.execute(postgres.from_rows(insert, rows))

    def rows(self, statement: sa.Executable, **parameters: Any) -> Sequence[Any]:
        """All result rows. `parameters` let a statement be built once, which is the slow part."""
        return self.connection.execute(statement, parameters).all()

    def among(self, query: Any, column: sa.Column[T], ids: Iterable[T] | None) -> Iterator[Any]:
        """The query's rows whose `column` is one of any number of `ids`; all rows for None."""
        if ids is None:
            yield from self.rows(query)
            return
        for condition in self.one_of(column, ids):
            yield from self.rows(query.where(condition))

    def one_of(self, column: sa.Column[T], ids: Iterable[T]) -> Iterator[sa.ColumnElement[bool]]:
        """Conditions, each for a statement of its own, that together match any number of `ids`."""
        if self.sqlite:
            yield from map(column.in_, batches(ids))
        elif whole := list(ids):
            yield postgres.one_of(column, whole)

    def delete(self, column: sa.Column[str], ids: Iterable[str]) -> None:
        """Delete the rows whose `column` is one of any number of `ids`."""
        for condition in self.one_of(column, ids):
            self.execute(column.table.delete().where(condition))

    def first(self, statement: sa.Executable, **parameters: Any) -> Any:
        return self.connection.execute(statement, parameters).first()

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
        # mode=rw never creates the file, and falls back to reading in a read-only folder.
        self._engine = (
            sqlite_engine(f"{location.as_uri()}?mode=rw")
            if isinstance(location, Path)
            else postgres.engine(location)
        )
        self.stand_in: Callable[[Mode], sa.Engine | None] | None = None
        """Asked before each transaction. It may refuse it, or name another engine to run it."""

    def touch(self) -> None:
        """Make the SQLite file, empty, if there is none."""
        # Closing any descriptor of a file drops all of the process's locks on it.
        with _sqlite_lock:
            if self.path:
                self.path.touch()

    def read(self) -> AbstractContextManager[Tx]:
        """A read-only transaction with one consistent view."""
        return self._transaction("read")

    def write(self) -> AbstractContextManager[Tx]:
        """A transaction that adds and drops no reference to a blob: metrics and renewals."""
        return self._transaction("write")

    def gate(self) -> AbstractContextManager[Tx]:
        """A transaction that runs alone across all processes. It must not touch the store."""
        return self._transaction("gate")

    def retried(self, action: Callable[[], T]) -> T:
        """Ride out a restart of the server. `action` must be safe to repeat after it committed."""
        deadline, pause = None, 0.1
        while True:
            check_abandoned()
            try:
                return action()
            except DisconnectedError:
                deadline = deadline or time.monotonic() + _RETRY_SECONDS
                if not self._reached or time.monotonic() > deadline:
                    raise
                time.sleep(pause)
                pause = min(pause * 2, 2)

    def run(self, begin: Callable[[], AbstractContextManager[Tx]], action: Callable[[Tx], T]) -> T:
        """Call `action` in the transaction that `begin` opens, `retried` as a whole."""

        def attempt() -> T:
            with begin() as tx:
                return action(tx)

        return self.retried(attempt)

    @contextmanager
    def _transaction(self, mode: Mode) -> Iterator[Tx]:
        try:
            with (
                postponed(Until.END),
                _sqlite_lock if self.path else nullcontext(),
                ((self.stand_in and self.stand_in(mode)) or self._engine).connect() as connection,
            ):
                self._reached = True
                self._begin(connection, mode)
                try:
                    yield Tx(connection, self.label)
                except OperationalError as error:
                    postgres.end_frozen(connection, error)
                    raise
                connection.commit()
        except IntegrityError:
            raise
        except DBAPIError as error:
            raise self._explain(error) from None

    def _begin(self, connection: sa.Connection, mode: Mode) -> None:
        if self.path:
            # 256 MiB, allocated as needed. A large catalog's indexes do not fit the default cache.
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
        transient = error.connection_invalidated or isinstance(error, OperationalError)
        return (DisconnectedError if transient else UnavailableError)(
            f"Cannot use the catalog {self.label}: {cause}. "
            "Check the URL, the account's rights and that the server is running."
        )


def sqlite_engine(uri: str, *, keep_open: bool = False) -> sa.Engine:
    """`keep_open` makes a database in memory last as long as the engine."""

    def connect() -> sqlite3.Connection:
        return sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)

    # No pool: a connection that stayed open would not notice the file being replaced.
    engine = sa.create_engine(
        "sqlite://", creator=connect, poolclass=sa.NullPool, hide_parameters=True
    )
    if keep_open:
        weakref.finalize(engine, sqlite3.connect(uri, uri=True, check_same_thread=False).close)
    return engine
