"""The catalog's tables. Only Alembic creates them; a test checks that its migrations match.

Times are seconds since the epoch by the database's clock. Columns of type `Typed` hold JSON that
keeps Python's types, and with them NaN and the infinities.
"""

import json
from typing import Any

import sqlalchemy as sa

from tensorkeep.store import tree
from tensorkeep.store.layout import new_id

REVISION = "0002"
VERSION_TABLE = "tensorkeep_version"

metadata = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


class Typed(sa.TypeDecorator[Any]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(tree.encode(value), separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else tree.loads(value)


def _table(name: str, *parts: Any, **options: Any) -> sa.Table:
    # The prefix lets the catalog share a database, with MLflow's `runs` and `metrics` too.
    return sa.Table(f"tk_{name}", metadata, *parts, **options)


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _link(name: str, target: str, **options: Any) -> sa.Column[Any]:
    options.setdefault("nullable", False)
    return sa.Column(name, sa.ForeignKey(f"tk_{target}", ondelete="RESTRICT"), **options)


registry = _table(
    "registry",
    sa.Column("id", sa.Text, primary_key=True),
    # Rises with every change that a restored backup must not be allowed to forget.
    _required("generation", sa.BigInteger),
    sa.Column("store", sa.Text),
    sa.Column("mlflow", sa.Text),
    sa.Column("latest_pass", Typed, key="last_pass"),
    # The highest id of a run that is gone. SQLite would give it to the next one.
    _required("last_freed_run", sa.BigInteger, server_default="0"),
)

runs = _table(
    "runs",
    sa.Column("id", _Serial, primary_key=True),
    _required("project", sa.Text),
    _required("name", sa.Text),
    _required("status", sa.Text, index=True),
    _required("owner", sa.Text),
    _required("process", sa.Text),
    _required("expires", sa.Double),
    _required("created", sa.Double),
    _required("updated", sa.Double),
    _required("config", Typed),
    sa.Column("signature", Typed),
    # The `version` of the policy that it was last pruned under.
    sa.Column("pruned_under", sa.Text),
    # False from a rebuild until someone sets a policy.
    _required("retention", sa.Boolean),
    sa.Column("mlflow_run_id", sa.Text),
    sa.Column("mlflow_state", Typed),
    # Where the process is that writes its rows: the trainer's host, or that of its server.
    sa.Column("host", sa.Text),
    # Its name in the store, and to callers who must follow it through a rename.
    sa.Column("key", sa.Text, default=new_id, index=True),
    sa.Column("annotations", Typed),
    # The names that it had, as `project/name`. References by id go on working under them.
    sa.Column("former", Typed),
    # When it went to the trash, and the generation of that change.
    sa.Column("removed", sa.Double, index=True),
    sa.Column("removed_in", sa.BigInteger),
    # The generation of its record in the store, if it has one.
    sa.Column("recorded_in", sa.BigInteger),
    # Its `Digest`: from its end until it logs again, and while it has rows in the journal.
    sa.Column("digest", sa.LargeBinary),
    sa.UniqueConstraint("project", "name", name="uq_tk_runs_name"),
)

attempts = _table(
    "attempts",
    sa.Column("id", _Serial, primary_key=True),
    _required("token", sa.Text),
    _link("run_id", "runs.id", index=True),
    _required("started", sa.Double),
    _required("config", Typed),
    _required("environment", Typed),
    sa.Column("restored_step", sa.BigInteger),
    # Its name in every registry that the run is copied to. Unlike the token, it grants nothing.
    sa.Column("key", sa.Text, default=new_id, index=True),
    sa.UniqueConstraint("token", name="uq_tk_attempts_token"),
)

# A stretch of logging: a new one begins at each start and at each restore.
segments = _table(
    "segments",
    sa.Column("id", _Serial, primary_key=True),
    _link("run_id", "runs.id", index=True),
    sa.Column("restored_step", sa.BigInteger),
    # When the restored checkpoint was saved.
    sa.Column("restored_from", sa.Double),
    sa.Column("rewound_to", sa.BigInteger),
    sa.Column("key", sa.Text, default=new_id),
)

series = _table(
    "series",
    _link("run_id", "runs.id", primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True),
    _required("segment_id", sa.BigInteger),
    _required("last_step", sa.BigInteger),
    _required("last", sa.Text),
    sa.Column("lowest", sa.Double),
    sa.Column("highest", sa.Double),
    _required("last_chunk", sa.Integer, server_default="0"),
    # Whether a rewind or a repeated step may have taken points off its line. The values above then
    # say nothing of the line, and `line` has its `Standing`, once that has been worked out.
    _required("tangled", sa.Boolean, server_default=sa.true()),
    sa.Column("line", Typed),
)

# Up to a few hundred points of one metric, packed as (int64 step, float64 value, float64 time).
chunks = _table(
    "chunks",
    _link("run_id", "runs.id", primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True),
    _link("segment_id", "segments.id", primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    _required("count", sa.Integer),
    # How many of the last points MLflow does not have yet.
    _required("unsent", sa.Integer, index=True),
    _required("points", sa.LargeBinary),
)

journal = _table(
    "journal",
    sa.Column("id", _Serial, primary_key=True),
    _link("run_id", "runs.id", index=True),
    _required("segment_id", sa.BigInteger),
    _required("points", sa.Integer),
    # Whether MLflow has them.
    _required("sent", sa.Boolean),
    _required("packed", sa.LargeBinary),
    sqlite_autoincrement=True,
)

# Attachments are rows too, with a `file` name, so that the same rules keep their bytes.
checkpoints = _table(
    "checkpoints",
    sa.Column("id", sa.Text, primary_key=True),
    _link("run_id", "runs.id"),
    # Order within a run is by (rank, step, generation). Ranks rise with each commit, except that
    # an older step that is imported takes the rank of the step that follows it, and a copy keeps
    # the rank that it has.
    _required("rank", sa.BigInteger),
    _required("generation", sa.BigInteger),
    sa.Column("step", sa.BigInteger),
    sa.Column("file", sa.Text),
    sa.Column("origin", Typed),
    _required("created", sa.Double),
    _required("metrics", Typed),
    _required("size", sa.BigInteger),
    sa.Column("optimizer_size", sa.BigInteger),
    _required("pinned", sa.Boolean),
    _required("trashed", sa.Boolean),
    _required("slimmed", sa.Boolean),
    # Zero while MLflow cannot know of the checkpoint. It rises whenever tensorkeep may change what
    # MLflow says of it, which voids the answers that retention got before.
    _required("mirrored", sa.Integer),
    sa.Column("mlflow_model_id", sa.Text, index=True),
    sa.Column("registered", sa.Text),
    # What else MLflow said of the versions that `registered` names, and when it confirmed them.
    sa.Column("versions", Typed),
    sa.Column("confirmed", sa.Double),
    sa.Column("parents", Typed),
    _required("plain", sa.Boolean, server_default=sa.false()),
    sa.Index("ix_tk_checkpoints_order", "run_id", "rank"),
    # So that a listing need not read the rows, whose metrics make them long.
    sa.Index(
        "ix_tk_checkpoints_sizes",
        *("run_id", "trashed", "file", "rank", "step", "size", "slimmed", "optimizer_size"),
    ),
)

# Checkpoints' metrics once more, for ranking. A `result` is one that is not among the run's logged
# points. Its row outlives the checkpoint, as points do.
scores = _table(
    "scores",
    sa.Column("checkpoint_id", sa.Text, primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True),
    _required("run_id", sa.BigInteger),
    _required("step", sa.BigInteger),
    _required("value", sa.Double),
    _required("time", sa.Double),
    _required("result", sa.Boolean),
    sa.Index("ix_tk_scores_value", "metric", "result", "value"),
    sa.Index("ix_tk_scores_results", "result", "run_id"),
    sqlite_with_rowid=False,
)

trash = _table(
    "trash",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    sa.Column("part", sa.Text, primary_key=True),
    _required("generation", sa.BigInteger),
    _required("removed", sa.Double),
    _required("expires", sa.Double, index=True),
    _required("routine", sa.Boolean),
    _required("reason", sa.Text),
)

packs = _table(
    "packs",
    sa.Column("name", sa.Text, primary_key=True),
    _required("size", sa.BigInteger),
    # The bytes of the blobs that it was written with, without its index.
    _required("payload", sa.BigInteger),
    _required("verified", sa.Double),
    _required("bad_index", sa.Boolean),
)

blobs = _table(
    "blobs",
    sa.Column("id", sa.Text, primary_key=True),
    _required("size", sa.BigInteger),
    _link("pack", "packs.name", index=True),
    _required("offset", sa.BigInteger),
    _required("stored", sa.BigInteger),
    _required("blocks", sa.LargeBinary),
    _link("base", "blobs.id", nullable=True, index=True),
    _required("damaged", sa.Boolean),
)

refs = _table(
    "refs",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    _link("blob_id", "blobs.id", primary_key=True, index=True),
    _required("optimizer", sa.Boolean),
    sqlite_with_rowid=False,
)

# Files that no row points into any more, until they are unlinked.
condemned = _table("condemned", sa.Column("name", sa.Text, primary_key=True))

marks = _table(
    "marks",
    sa.Column("checkpoint_id", sa.Text, primary_key=True),
    sa.Column("generation", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("event", sa.Text, primary_key=True),
    _required("written", sa.Boolean, index=True),
    # What waits here until the mark is stored: a copied checkpoint's manifest, or a run's record.
    sa.Column("manifest", sa.LargeBinary),
)

# The ids of freed checkpoints and the keys of freed runs and attempts, which no copy brings back.
tombstones = _table(
    "tombstones",
    sa.Column("id", sa.Text, primary_key=True),
    # That of its mark, for as long as that is a file of its own.
    sa.Column("generation", sa.BigInteger, index=True),
)

# Rows that expire unless their holder renews them: jobs, leases, watchers, claims and locks.
holds = _table(
    "holds",
    sa.Column("id", sa.Text, primary_key=True),
    _required("kind", sa.Text),
    _required("subject", sa.Text),
    sa.Column("note", sa.Text),
    _required("process", sa.Text),
    _required("expires", sa.Double),
    sa.Index("ix_tk_holds_subject", "kind", "subject"),
)

job_pins = _table(
    "job_pins",
    _link("job_id", "holds.id", primary_key=True),
    _link("blob_id", "blobs.id", primary_key=True, index=True),
)

# Jobs that were closed without a commit. A frozen writer may still add files under these ids.
dead_jobs = _table(
    "dead_jobs", sa.Column("id", sa.Text, primary_key=True), _required("closed", sa.Double)
)

policies = _table(
    "policies",
    sa.Column("target", sa.Text, primary_key=True),
    _required("rules", Typed),
    _required("version", sa.Text),
)

events = _table(
    "events",
    sa.Column("id", _Serial, primary_key=True),
    _required("time", sa.Double),
    _required("actor", sa.Text),
    _required("action", sa.Text),
    _required("target", sa.Text),
    sa.Column("step", sa.BigInteger),
    sa.Column("checkpoint_id", sa.Text, index=True),
    _required("reason", sa.Text),
    sa.Column("run_id", sa.BigInteger, index=True),
    sa.Index("ix_tk_events_target", "target", "step"),
)

evaluations = _table(
    "evaluations",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    _required("time", sa.Double),
    _required("metrics", Typed),
    _required("details", Typed),
    sa.Column("error", sa.Text),
    # The metrics as a copy last brought them, which tells what has changed on which side since.
    sa.Column("copied", Typed),
)

outbox = _table(
    "outbox",
    sa.Column("id", _Serial, primary_key=True),
    # No foreign key: the message that a run is gone outlives it.
    _required("run_id", _Serial, index=True),
    _required("kind", sa.Text),
    sa.Column("checkpoint_id", sa.Text, index=True),
    _required("time", sa.Double),
    _required("payload", Typed),
    sqlite_autoincrement=True,
)

tokens = _table(
    "tokens",
    sa.Column("name", sa.Text, primary_key=True),
    _required("sha256", sa.Text, key="digest"),
    _required("scope", sa.Text),
    sa.Column("project", sa.Text),
    _required("created", sa.Double),
    sa.Column("revoked", sa.Double),
    _required("hide_secrets", sa.Boolean, server_default=sa.false()),
    sa.UniqueConstraint("digest", name="uq_tk_tokens_digest"),
)
