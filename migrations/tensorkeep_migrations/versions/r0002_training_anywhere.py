"""Tokens that hide secrets, the host that writes for each run, and what copies need."""

import hashlib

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
    _add_keys()
    _add_tombstones()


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
    op.create_table("tk_tombstones", sa.Column("id", sa.Text(), primary_key=True))
    op.execute(
        "INSERT INTO tk_tombstones SELECT DISTINCT checkpoint_id FROM tk_events "
        "WHERE action = 'remove' AND NOT EXISTS "
        "(SELECT 1 FROM tk_checkpoints WHERE tk_checkpoints.id = tk_events.checkpoint_id)"
    )
