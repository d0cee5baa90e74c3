"""The schema's version, its migration, and the registry's own row."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog import tables
from tensorkeep.catalog.database import Database, Tx
from tensorkeep.errors import ConflictError
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import newer_format

MLFLOW_OFF = "off"
MLFLOW_EMBEDDED = "embedded"
_MIGRATION_LOCK = int.from_bytes(b"tkeep")


@dataclass(frozen=True)
class Header:
    id: str
    generation: int
    store: str | None
    """None for the folder's own store, so that the folder can be moved."""
    mlflow: str | None
    last_pass: dict[str, Any] | None


def _revision(tx: Tx) -> str | None:
    if not sa.inspect(tx.connection).has_table(tables.VERSION_TABLE):
        return None
    version = sa.table(tables.VERSION_TABLE, sa.column("version_num"))
    found: str | None = tx.scalar(sa.select(version))
    return found


def revision(database: Database) -> str | None:
    """None if there is no catalog. A revision from a later release is refused."""
    if database.path and not database.path.exists():
        return None
    with database.read() as tx:
        found = _revision(tx)
    if found is not None and found > tables.REVISION:
        raise newer_format(f"The catalog {database.label}", found)
    return found


def check_current(database: Database, found: str) -> None:
    if found != tables.REVISION:
        raise ConflictError(
            f"The catalog {database.label} has schema {found}, and this tensorkeep needs "
            f"{tables.REVISION}. Stop its other clients and run `tensorkeep migrate`."
        )


def migrate(database: Database, *, store: str | None = None, mlflow: str | None = None) -> None:
    """Create or upgrade the catalog in one transaction. Any number of processes may race here."""
    from alembic import command
    from alembic.config import Config

    with database.write() as tx:
        if not tx.sqlite:
            tx.scalar(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config = Config(attributes={"connection": tx.connection})
        config.set_main_option("script_location", "tensorkeep_migrations:.")
        command.upgrade(config, "head")
        if tx.first(sa.select(tables.registry.c.id)) is None:
            row = {"id": new_id(), "generation": 0, "store": store, "mlflow": mlflow}
            tx.execute(tables.registry.insert().values(**row))


def header(tx: Tx) -> Header:
    return Header(**tx.first(sa.select(tables.registry))._asdict())


def update(tx: Tx, **values: Any) -> None:
    tx.execute(tables.registry.update().values(**values))
