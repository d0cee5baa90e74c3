"""What is particular to PostgreSQL: its connections, and a gate that no frozen client can hold."""

import json
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from tensorkeep.catalog import tables
from tensorkeep.errors import InvalidInputError, UnavailableError
from tensorkeep.settings import lifetime

_LOCK_TIMEOUT = "55P03"
_DEFAULTS = {
    "application_name": "tensorkeep",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    # Without these, a call to a host that has vanished waits for hours.
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}
_SETTINGS = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', :idle, true),"
    " set_config('lock_timeout', :lock, true), set_config('synchronous_commit', 'on', true)"
)
_TAKE_GATE = tables.registry.update().values(generation=tables.registry.c.generation)
_END_FROZEN = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE datname = current_database() AND usename = current_user"
    " AND application_name = current_setting('application_name') AND backend_xid IS NOT NULL"
    " AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => :seconds)"
)

_engines: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for each in _engines:
        each.dispose(close=False)


os.register_at_fork(after_in_child=_after_fork_in_child)


def engine(url: str) -> sa.Engine:
    try:
        parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
        # The rest of a password with a bare `@` would be taken for the host, and shown in errors.
        if "@" in (parsed.host or ""):
            raise ValueError
        made = sa.create_engine(
            parsed.update_query_dict({**_DEFAULTS, **parsed.query}),
            # Behind PgBouncer each transaction may get a session that lacks what was prepared.
            connect_args={"prepare_threshold": None},
            pool_pre_ping=True,
            max_overflow=-1,
            hide_parameters=True,
            isolation_level="READ COMMITTED",
        )
    except ImportError:
        raise UnavailableError(
            "PostgreSQL needs psycopg. Install tensorkeep with its `postgres` extra."
        ) from None
    except (ArgumentError, ValueError):
        raise InvalidInputError(
            "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database, "
            "with special characters in the password percent-encoded."
        ) from None
    _engines.add(made)
    weakref.finalize(made, _close_pool, made.pool, os.getpid())
    return made


def _close_pool(pool: sa.Pool, owner: int) -> None:
    if os.getpid() == owner:
        pool.dispose()


def one_of(column: sa.Column[Any], values: list[Any]) -> sa.ColumnElement[bool]:
    """One parameter for all, since each costs the client more than its row costs the server."""
    return column == sa.any_(sa.literal(values, sa.ARRAY(column.type)))


def from_rows(insert: Any, rows: Sequence[dict[str, Any]]) -> Any:
    """The insert as one statement, with the rows as one parameter."""
    text = json.dumps(rows, default=lambda data: f"\\x{data.hex()}")
    blank: sa.ColumnElement[Any] = sa.literal_column(f"NULL::{insert.table.name}")
    given = sa.func.json_populate_recordset(blank, sa.cast(sa.literal(text, sa.Text), sa.JSON))
    return insert.from_select(rows[0], sa.select(given.table_valued(*rows[0])))


def begin(connection: sa.Connection, mode: Literal["read", "write", "gate"]) -> None:
    if mode == "read":
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return
    if mode == "write":
        set_limits(connection, waits=False)
        return
    while True:
        try:
            take_gate(connection)
            return
        except OperationalError as error:
            if not end_frozen(connection, error):
                raise


def end_frozen(connection: sa.Connection, error: OperationalError) -> bool:
    """If the error is that of too long a wait for a lock: roll back, and end frozen sessions.

    The server itself disconnects a client that freezes between two statements. It does not notice
    one that freezes in the middle of a batch.
    """
    if getattr(error.orig, "sqlstate", None) != _LOCK_TIMEOUT:
        return False
    connection.rollback()
    with suppress(DBAPIError):  # An account that may not end sessions just goes on waiting.
        connection.execute(_END_FROZEN, {"seconds": lifetime()})
    connection.rollback()
    return True


def set_limits(connection: sa.Connection, *, waits: bool) -> None:
    """Limit how long the transaction may be idle, and perhaps how long it waits for a lock."""
    idle = max(int(lifetime() * 1000), 1)
    connection.execute(_SETTINGS, {"idle": str(idle), "lock": str(2 * idle if waits else 0)})


def take_gate(connection: sa.Connection) -> None:
    """Under READ COMMITTED each later statement sees all that earlier holders committed."""
    set_limits(connection, waits=True)
    connection.execute(_TAKE_GATE)
