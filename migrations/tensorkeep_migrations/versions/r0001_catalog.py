"""The first catalog."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "tk_condemned",
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "tk_dead_jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("closed", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "tk_events",
        sa.Column("id", serial, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=True),
        sa.Column("checkpoint_id", sa.Text(), nullable=True),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_tk_events_target", "tk_events", ["target", "step"])
    op.create_table(
        "tk_holds",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=True),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_tk_holds_subject", "tk_holds", ["kind", "subject"])
    op.create_table(
        "tk_marks",
        sa.Column("checkpoint_id", sa.Text(), nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("written", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("checkpoint_id", "generation", "event"),
    )
    op.create_index("ix_tk_marks_written", "tk_marks", ["written"])
    op.create_table(
        "tk_packs",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("payload", sa.BigInteger(), nullable=False),
        sa.Column("verified", sa.Double(), nullable=False),
        sa.Column("bad_index", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "tk_policies",
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("rules", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("target"),
    )
    op.create_table(
        "tk_registry",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("store", sa.Text(), nullable=True),
        sa.Column("mlflow", sa.Text(), nullable=True),
        sa.Column("last_pass", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "tk_runs",
        sa.Column("id", serial, nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("updated", sa.Double(), nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("signature", sa.Text(), nullable=True),
        sa.Column("pruned_under", sa.Text(), nullable=True),
        sa.Column("retention", sa.Boolean(), nullable=False),
        sa.Column("mlflow_run_id", sa.Text(), nullable=True),
        sa.Column("mlflow_state", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("project", "name", name="uq_tk_runs_name"),
    )
    op.create_table(
        "tk_tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("revoked", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("name"),
        sa.UniqueConstraint("digest", name="uq_tk_tokens_digest"),
    )
    op.create_table(
        "tk_attempts",
        sa.Column("id", serial, nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("run_id", serial, nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("restored_step", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("token", name="uq_tk_attempts_token"),
    )
    op.create_index("ix_tk_attempts_run_id", "tk_attempts", ["run_id"])
    op.create_table(
        "tk_blobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("pack", sa.Text(), nullable=False),
        sa.Column("offset", sa.BigInteger(), nullable=False),
        sa.Column("stored", sa.BigInteger(), nullable=False),
        sa.Column("blocks", sa.LargeBinary(), nullable=False),
        sa.Column("base", sa.Text(), nullable=True),
        sa.Column("damaged", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["base"], ["tk_blobs.id"], ondelete="RESTRICT"),
        sa.ForeignKeyConstraint(["pack"], ["tk_packs.name"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_tk_blobs_base", "tk_blobs", ["base"])
    op.create_index("ix_tk_blobs_pack", "tk_blobs", ["pack"])
    op.create_table(
        "tk_checkpoints",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run_id", serial, nullable=False),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=True),
        sa.Column("file", sa.Text(), nullable=True),
        sa.Column("origin", sa.Text(), nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("metrics", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("optimizer_size", sa.BigInteger(), nullable=True),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("trashed", sa.Boolean(), nullable=False),
        sa.Column("slimmed", sa.Boolean(), nullable=False),
        sa.Column("mirrored", sa.Integer(), nullable=False),
        sa.Column("mlflow_model_id", sa.Text(), nullable=True),
        sa.Column("registered", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_tk_checkpoints_mlflow_model_id", "tk_checkpoints", ["mlflow_model_id"])
    op.create_index("ix_tk_checkpoints_order", "tk_checkpoints", ["run_id", "rank"])
    op.create_table(
        "tk_outbox",
        sa.Column("id", serial, nullable=False),
        sa.Column("run_id", serial, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("checkpoint_id", sa.Text(), nullable=True),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("payload", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_tk_outbox_checkpoint_id", "tk_outbox", ["checkpoint_id"])
    op.create_index("ix_tk_outbox_run_id", "tk_outbox", ["run_id"])
    op.create_table(
        "tk_segments",
        sa.Column("id", serial, nullable=False),
        sa.Column("run_id", serial, nullable=False),
        sa.Column("restored_step", sa.BigInteger(), nullable=True),
        sa.Column("restored_from", sa.Double(), nullable=True),
        sa.Column("rewound_to", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_tk_segments_run_id", "tk_segments", ["run_id"])
    op.create_table(
        "tk_series",
        sa.Column("run_id", serial, nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("segment_id", sa.BigInteger(), nullable=False),
        sa.Column("last_step", sa.BigInteger(), nullable=False),
        sa.Column("last", sa.Text(), nullable=False),
        sa.Column("lowest", sa.Double(), nullable=True),
        sa.Column("highest", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("run_id", "metric"),
    )
    op.create_table(
        "tk_chunks",
        sa.Column("run_id", serial, nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("segment_id", serial, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column("unsent", sa.Integer(), nullable=False),
        sa.Column("points", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["tk_runs.id"], ondelete="RESTRICT"),
        sa.ForeignKeyConstraint(["segment_id"], ["tk_segments.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("run_id", "metric", "segment_id", "number"),
    )
    op.create_index("ix_tk_chunks_unsent", "tk_chunks", ["unsent"])
    op.create_table(
        "tk_evaluations",
        sa.Column("checkpoint_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("metrics", sa.Text(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["tk_checkpoints.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("checkpoint_id", "name"),
    )
    op.create_table(
        "tk_job_pins",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("blob_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["blob_id"], ["tk_blobs.id"], ondelete="RESTRICT"),
        sa.ForeignKeyConstraint(["job_id"], ["tk_holds.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("job_id", "blob_id"),
    )
    op.create_index("ix_tk_job_pins_blob_id", "tk_job_pins", ["blob_id"])
    op.create_table(
        "tk_refs",
        sa.Column("checkpoint_id", sa.Text(), nullable=False),
        sa.Column("blob_id", sa.Text(), nullable=False),
        sa.Column("optimizer", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["blob_id"], ["tk_blobs.id"], ondelete="RESTRICT"),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["tk_checkpoints.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("checkpoint_id", "blob_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_tk_refs_blob_id", "tk_refs", ["blob_id"])
    op.create_table(
        "tk_trash",
        sa.Column("checkpoint_id", sa.Text(), nullable=False),
        sa.Column("part", sa.Text(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("removed", sa.Double(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.Column("routine", sa.Boolean(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["tk_checkpoints.id"], ondelete="RESTRICT"),
        sa.PrimaryKeyConstraint("checkpoint_id", "part"),
    )
    op.create_index("ix_tk_trash_expires", "tk_trash", ["expires"])
