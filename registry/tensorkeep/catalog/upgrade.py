"""Opening a catalog of an earlier revision: a folder's upgrades itself, or is read from a copy."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from tensorkeep.catalog import schema, tables
from tensorkeep.catalog.database import Database, Mode, sqlite_engine
from tensorkeep.errors import ConflictError, UnavailableError
from tensorkeep.store.layout import new_id

_SQLITE_HEADER_BYTES = 100


def make_usable(database: Database, found: str) -> None:
    """Let this release use a catalog whose revision is `found`.

    Raises ConflictError for an earlier one in PostgreSQL, which has clients on other machines.
    """
    if found == tables.REVISION:
        return
    if database.path is None:
        raise ConflictError(
            f"The catalog {database.label} has schema {found}, and this tensorkeep needs "
            f"{tables.REVISION}. Let the runs of the earlier release end, run `tensorkeep "
            "migrate`, and upgrade every client that connects directly."
        )
    try:
        schema.migrate(Database(database.path))
    except (ConflictError, UnavailableError):
        read_from_copy(database)


def read_from_copy(database: Database) -> None:
    """Make a folder's catalog readable whatever its revision, with no change to its file."""
    if database.path:
        database.stand_in = _UpgradedCopy(database.path).engine_for


class _UpgradedCopy:
    """Stands in for a file that cannot be upgraded now: it is read-only, or an earlier release is
    at work in it. Reads go to an upgraded copy in memory, and each write tries the upgrade again.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, Database(path)
        self._copied: object = None
        """The `_state` of the file when it was last looked at."""
        self._engine: sa.Engine | None = None
        self._upgraded = False

    def engine_for(self, mode: Mode) -> sa.Engine | None:
        """The copy's engine, or None for the file's own. The caller holds the lock on SQLite."""
        if self._upgraded:
            return None
        if mode != "read":
            schema.migrate(self._file)
            self._engine, self._upgraded = None, True
        elif (state := self._state()) is None or state != self._copied:
            self._engine, self._copied = self._copy(), state
            self._upgraded = self._engine is None
        return self._engine

    def _state(self) -> object:
        try:
            with self._path.open("rb") as file:
                # The header counts commits, of which several may fall within one tick of mtime.
                return file.read(_SQLITE_HEADER_BYTES), self._path.stat().st_mtime_ns
        except OSError:
            return None

    def _copy(self) -> sa.Engine | None:
        uri = f"file:{new_id()}?mode=memory&cache=shared"
        with self._file.read() as tx:
            if schema.revision_in(tx) == tables.REVISION:
                return None
            engine = sqlite_engine(uri, keep_open=True)
            with closing(sqlite3.connect(uri, uri=True)) as target:
                tx.connection.connection.backup(target)
        copy = Database(self._path)
        copy.stand_in = lambda _: engine
        with copy.write() as tx:
            schema.apply_revisions(tx)
        return engine
