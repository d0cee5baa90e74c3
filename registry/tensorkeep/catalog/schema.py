"""The schema's version, its migration, and the registry's own row."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog import tables
from tensorkeep.catalog.database import Database, Tx
from tensorkeep.catalog.liveness import is_live
from tensorkeep.errors import ConflictError
from tensorkeep.refs import Target
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import newer_format

MLFLOW_OFF = "off"
MLFLOW_EMBEDDED = "embedded"
_MIGRATION_LOCK = int.from_bytes(b"tkeep")


@dataclass(frozen=True)
class Header:
    """The one row of the table `registry`."""

    id: str
    generation: int
    store: str | None
    """None for the folder's own store, so that the folder can be moved."""
    mlflow: str | None
    last_pass: dict[str, Any] | None
    last_freed_run: int


_REVISION = sa.select(sa.table(tables.VERSION_TABLE, sa.column("version_num")))
_HEADER = sa.select(_REVISION.scalar_subquery(), tables.registry)


def revision_in(tx: Tx) -> str | None:
    """The catalog's revision; None if there is no catalog. That of a later release is refused."""
    if not sa.inspect(tx.connection).has_table(tables.VERSION_TABLE):
        return None
    found: str | None = tx.scalar(_REVISION)
    _refuse_later(tx, found)
    return found


def _refuse_later(tx: Tx, found: str | None) -> None:
    if found is not None and found > tables.REVISION:
        raise newer_format(f"The catalog {tx.label}", found)


def revision(database: Database) -> str | None:
    """`revision_in` a transaction of its own."""
    if database.path and not database.path.exists():
        return None
    with database.read() as tx:
        return revision_in(tx)


@contextmanager
def _without_alembics_notes() -> Iterator[None]:
    """Silence Alembic below WARNING, but not for good: the program may use Alembic itself."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    with ExitStack() as stack:
        for name in ("alembic.runtime.migration", "alembic.runtime.plugins"):
            logging.getLogger(name).addFilter(matters)
            stack.callback(logging.getLogger(name).removeFilter, matters)
        yield


@_without_alembics_notes()
def apply_revisions(tx: Tx) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", "tensorkeep_migrations:.")
    command.upgrade(config, "head")


def migrate(database: Database, *, store: str | None = None, mlflow: str | None = None) -> None:
    """Create or upgrade the catalog in one transaction. Any number of processes may race here.

    Raises ConflictError, and changes nothing, while an earlier release has a live run or job.
    """
    if (found := revision(database)) == tables.REVISION:
        return
    if found:
        # First without a lock, so that a refusal holds up nobody's training.
        with database.read() as tx:
            if revision_in(tx) == found:
                _check_idle(tx)

    def change(tx: Tx) -> None:
        if not tx.sqlite:
            tx.scalar(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if revision_in(tx) == tables.REVISION:
            return
        apply_revisions(tx)
        # Only now does PostgreSQL hold the tables' locks, which keep new runs from starting.
        _check_idle(tx)
        if tx.first(sa.select(tables.registry.c.id)) is None:
            row = {"id": new_id(), "generation": 0, "store": store, "mlflow": mlflow}
            tx.execute(tables.registry.insert().values(**row))

    database.run(database.write, change)


def _check_idle(tx: Tx) -> None:
    """Raise if a run or a job is live. It reads only columns that every revision has."""
    run, hold = tables.runs.c, tables.holds.c
    running = sa.select(run.project, run.name, run.process, run.expires).order_by(run.id)
    jobs = sa.select(hold.subject, hold.process, hold.expires).where(hold.kind == "job")
    busy = [
        f"run {Target(row.project, row.name)}"
        for row in tx.rows(running.where(run.status == "running"))
        if is_live(tx, row)
    ] or [f"job ({row.subject})" for row in tx.rows(jobs) if is_live(tx, row)]
    if busy:
        more = f" and {len(busy) - 1} more" if busy[1:] else ""
        raise ConflictError(
            f"The catalog {tx.label} needs an upgrade before this tensorkeep can write to it, but "
            f"an older release has the live {busy[0]}{more} in it, which the upgrade would break. "
            "Try again when that has ended, or use the older release until then."
        )


def header(tx: Tx) -> Header:
    """Every change reads it, so it also stops this process once a later release has upgraded."""
    found, *values = tx.first(_HEADER)
    _refuse_later(tx, found)
    return Header(**dict(zip(tables.registry.c.keys(), values, strict=True)))


def update(tx: Tx, **values: Any) -> None:
    tx.execute(tables.registry.update().values(**values))
