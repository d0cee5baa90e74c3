"""What servers and copies need, and what finding, renaming and removing runs needs."""

import hashlib
import json
import math
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # The first release checks the revision only when it opens a registry. It reads the first of
    # these columns before each change, and the second for each request to its server, so their
    # new names stop a process of that release that is still running.
    op.alter_column("tk_registry", "last_pass", new_column_name="latest_pass")
    op.alter_column("tk_tokens", "digest", new_column_name="sha256")

    op.add_column("tk_tokens", _flag("hide_secrets"))
    op.add_column("tk_runs", sa.Column("host", sa.Text(), nullable=True))
    op.create_index("ix_tk_runs_status", "tk_runs", ["status"])

    op.add_column("tk_evaluations", sa.Column("copied", sa.Text(), nullable=True))
    op.add_column("tk_marks", sa.Column("manifest", sa.LargeBinary(), nullable=True))
    op.add_column("tk_checkpoints", sa.Column("parents", sa.Text(), nullable=True))
    op.add_column("tk_checkpoints", _flag("plain"))
    op.add_column("tk_checkpoints", sa.Column("versions", sa.Text(), nullable=True))
    op.add_column("tk_checkpoints", sa.Column("confirmed", sa.Double(), nullable=True))
    _add_keys()
    _add_tombstones()
    _add_to_runs()
    _unlink_outbox()
    _add_scores()
    _add_journal()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def _add_keys() -> None:
    """The keys follow from the rows, so that every upgrade of one catalog gives the same ones."""
    op.add_column("tk_attempts", sa.Column("key", sa.Text(), nullable=True))
    op.add_column("tk_segments", sa.Column("key", sa.Text(), nullable=True))
    op.create_index("ix_tk_attempts_key", "tk_attempts", ["key"])
    connection = op.get_bind()
    rows = [
        {"id": row.id, "key": hashlib.sha256(row.token.encode()).hexdigest()[:20]}
        for row in connection.execute(sa.text("SELECT id, token FROM tk_attempts"))
    ]
    if rows:
        connection.execute(sa.text("UPDATE tk_attempts SET key = :key WHERE id = :id"), rows)
    op.execute(
        "UPDATE tk_segments SET key = (SELECT min(key) FROM tk_attempts "
        "WHERE run_id = tk_segments.run_id) || '-' || CAST(id AS TEXT)"
    )


def _add_tombstones() -> None:
    op.create_table(
        "tk_tombstones",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("generation", sa.BigInteger(), index=True),
    )
    op.execute(
        "INSERT INTO tk_tombstones (id) SELECT DISTINCT checkpoint_id FROM tk_events "
        "WHERE action = 'remove' AND NOT EXISTS "
        "(SELECT 1 FROM tk_checkpoints WHERE tk_checkpoints.id = tk_events.checkpoint_id)"
    )


def _add_to_runs() -> None:
    zero: dict[str, Any] = {"nullable": False, "server_default": "0"}
    added: list[tuple[str, sa.Column[Any]]] = [
        ("registry", sa.Column("last_freed_run", sa.BigInteger(), **zero)),
        ("runs", sa.Column("key", sa.Text(), index=True)),
        ("runs", sa.Column("annotations", sa.Text())),
        ("runs", sa.Column("former", sa.Text())),
        ("runs", sa.Column("removed", sa.Double(), index=True)),
        ("runs", sa.Column("removed_in", sa.BigInteger())),
        ("runs", sa.Column("recorded_in", sa.BigInteger())),
        ("runs", sa.Column("digest", sa.LargeBinary())),
        ("series", sa.Column("last_chunk", sa.Integer(), **zero)),
        ("series", sa.Column("tangled", sa.Boolean(), nullable=False, server_default=sa.true())),
        ("series", sa.Column("line", sa.Text())),
        ("events", sa.Column("run_id", sa.BigInteger(), index=True)),
    ]
    for table, column in added:
        op.add_column(f"tk_{table}", column)
    op.create_index("ix_tk_events_checkpoint_id", "tk_events", ["checkpoint_id"])
    sizes = ["run_id", "trashed", "file", "rank", "step", "size", "slimmed", "optimizer_size"]
    op.create_index("ix_tk_checkpoints_sizes", "tk_checkpoints", sizes)
    connection = op.get_bind()
    first = "SELECT min(token) FROM tk_attempts WHERE run_id = tk_runs.id"
    rows = [
        {"id": id_, "key": hashlib.sha256(f"run {id_} {token}".encode()).hexdigest()[:20]}
        | {"name": f"{project}/{name}"}
        for id_, project, name, token in connection.execute(
            sa.text(f"SELECT id, project, name, ({first}) FROM tk_runs")
        )
    ]
    if rows:
        connection.execute(sa.text("UPDATE tk_runs SET key = :key WHERE id = :id"), rows)
        connection.execute(sa.text("UPDATE tk_events SET run_id = :id WHERE target = :name"), rows)


def _unlink_outbox() -> None:
    """Drop its foreign key. On SQLite that means making the table anew, and naming the key."""
    with op.batch_alter_table(
        "tk_outbox",
        naming_convention={"fk": "%(table_name)s_%(column_0_name)s_fkey"},
        table_kwargs={"sqlite_autoincrement": True},
    ) as outbox:
        outbox.drop_constraint("tk_outbox_run_id_fkey", type_="foreignkey")


def _numbers(text: str) -> dict[str, float]:
    """Stored metrics, in which a value that is not finite is wrapped."""
    node = json.loads(text)
    values = (float(item["v"]) if isinstance(item, dict) else item for item in node["items"])
    return dict(zip(node["keys"], values, strict=True))


def _add_scores() -> None:
    scores = op.create_table(
        "tk_scores",
        sa.Column("checkpoint_id", sa.Text(), primary_key=True),
        sa.Column("metric", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.BigInteger(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("result", sa.Boolean(), nullable=False),
        sqlite_with_rowid=False,
    )
    connection = op.get_bind()
    recorded = {
        (checkpoint_id, metric): time
        for checkpoint_id, time, metrics in connection.execute(
            sa.text("SELECT checkpoint_id, time, metrics FROM tk_evaluations ORDER BY time")
        )
        for metric in _numbers(metrics)
    }
    saved = connection.execute(
        sa.text(
            "SELECT id, run_id, step, created, metrics, origin IS NOT NULL OR NOT EXISTS "
            "(SELECT 1 FROM tk_segments WHERE run_id = tk_checkpoints.run_id) FROM tk_checkpoints"
        )
    ).all()
    for start in range(0, len(saved), 1000):
        rows = [
            {"checkpoint_id": id_, "metric": metric, "run_id": run_id, "value": value}
            | {"step": step, "time": recorded.get((id_, metric), created)}
            | {"result": bool(unlogged) or (id_, metric) in recorded}
            for id_, run_id, step, created, metrics, unlogged in saved[start : start + 1000]
            for metric, value in _numbers(metrics).items()
            if not math.isnan(value)
        ]
        if rows:
            connection.execute(scores.insert(), rows)
    op.create_index("ix_tk_scores_value", "tk_scores", ["metric", "result", "value"])
    op.create_index("ix_tk_scores_results", "tk_scores", ["result", "run_id"])


def _add_journal() -> None:
    run = sa.ForeignKey("tk_runs.id", ondelete="RESTRICT")
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "tk_journal",
        sa.Column("id", serial, primary_key=True),
        sa.Column("run_id", serial, run, nullable=False, index=True),
        sa.Column("segment_id", sa.BigInteger(), nullable=False),
        sa.Column("points", sa.Integer(), nullable=False),
        sa.Column("sent", sa.Boolean(), nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sqlite_autoincrement=True,
    )
