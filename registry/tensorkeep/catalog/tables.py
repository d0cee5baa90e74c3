"""The schema. Only Alembic creates it; a test holds the two together.

Times are seconds since the epoch by the database's clock. Columns of type `Typed` hold JSON that
keeps Python's types, and with them NaN and the infinities.
"""

import json
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from tensorkeep.store import tree

REVISION = "0001"
VERSION_TABLE = "tensorkeep_version"

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")


class Typed(TypeDecorator[Any]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(tree.encode(value), separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else tree.decode(json.loads(value))


def _table(name: str, *parts: Any, **options: Any) -> Table:
    # The prefix lets the catalog share a database, with MLflow's `runs` and `metrics` too.
    return Table(f"tk_{name}", metadata, *parts, **options)


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _link(name: str, target: str, **options: Any) -> Column[Any]:
    options.setdefault("nullable", False)
    return Column(name, ForeignKey(f"tk_{target}", ondelete="RESTRICT"), **options)


registry = _table(
    "registry",
    Column("id", Text, primary_key=True),
    # Rises with every change that a restored backup must not be allowed to forget.
    _required("generation", BigInteger),
    Column("store", Text),
    Column("mlflow", Text),
    Column("last_pass", Typed),
)

runs = _table(
    "runs",
    Column("id", _Serial, primary_key=True),
    _required("project", Text),
    _required("name", Text),
    _required("status", Text),
    _required("owner", Text),
    _required("process", Text),
    _required("expires", Double),
    _required("created", Double),
    _required("updated", Double),
    _required("config", Typed),
    Column("signature", Typed),
    # The `version` of the policy that it was last pruned under.
    Column("pruned_under", Text),
    # False from a rebuild until someone sets a policy.
    _required("retention", Boolean),
    Column("mlflow_run_id", Text),
    Column("mlflow_state", Typed),
    UniqueConstraint("project", "name", name="uq_tk_runs_name"),
)

attempts = _table(
    "attempts",
    Column("id", _Serial, primary_key=True),
    _required("token", Text),
    _link("run_id", "runs.id", index=True),
    _required("started", Double),
    _required("config", Typed),
    _required("environment", Typed),
    Column("restored_step", BigInteger),
    UniqueConstraint("token", name="uq_tk_attempts_token"),
)

# A stretch of logging: a new one begins at each start and at each restore.
segments = _table(
    "segments",
    Column("id", _Serial, primary_key=True),
    _link("run_id", "runs.id", index=True),
    Column("restored_step", BigInteger),
    # When the restored checkpoint was saved.
    Column("restored_from", Double),
    Column("rewound_to", BigInteger),
)

series = _table(
    "series",
    _link("run_id", "runs.id", primary_key=True),
    Column("metric", Text, primary_key=True),
    _required("segment_id", BigInteger),
    _required("last_step", BigInteger),
    _required("last", Text),
    Column("lowest", Double),
    Column("highest", Double),
)

# Up to a few hundred points of one metric, packed as (int64 step, float64 value, float64 time).
chunks = _table(
    "chunks",
    _link("run_id", "runs.id", primary_key=True),
    Column("metric", Text, primary_key=True),
    _link("segment_id", "segments.id", primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    _required("count", Integer),
    # How many of the last points MLflow does not have yet.
    _required("unsent", Integer, index=True),
    _required("points", LargeBinary),
)

# Attached samples are rows too, with a `file` name, so that the same rules keep their bytes.
checkpoints = _table(
    "checkpoints",
    Column("id", Text, primary_key=True),
    _link("run_id", "runs.id"),
    # Order within a run is by (rank, step, generation). The rank is the commit's generation,
    # except that an older step that is imported takes the rank of the step that follows it.
    _required("rank", BigInteger),
    _required("generation", BigInteger),
    Column("step", BigInteger),
    Column("file", Text),
    Column("origin", Typed),
    _required("created", Double),
    _required("metrics", Typed),
    _required("size", BigInteger),
    Column("optimizer_size", BigInteger),
    _required("pinned", Boolean),
    _required("trashed", Boolean),
    _required("slimmed", Boolean),
    # Zero while MLflow cannot know of it; rises whenever tensorkeep may change what MLflow says.
    _required("mirrored", Integer),
    Column("mlflow_model_id", Text, index=True),
    Column("registered", Text),
    Index("ix_tk_checkpoints_order", "run_id", "rank"),
)

trash = _table(
    "trash",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    Column("part", Text, primary_key=True),
    _required("generation", BigInteger),
    _required("removed", Double),
    _required("expires", Double, index=True),
    _required("routine", Boolean),
    _required("reason", Text),
)

packs = _table(
    "packs",
    Column("name", Text, primary_key=True),
    _required("size", BigInteger),
    # The bytes of the blobs that it was written with, without its index.
    _required("payload", BigInteger),
    _required("verified", Double),
    _required("bad_index", Boolean),
)

blobs = _table(
    "blobs",
    Column("id", Text, primary_key=True),
    _required("size", BigInteger),
    _link("pack", "packs.name", index=True),
    _required("offset", BigInteger),
    _required("stored", BigInteger),
    _required("blocks", LargeBinary),
    _link("base", "blobs.id", nullable=True, index=True),
    _required("damaged", Boolean),
)

refs = _table(
    "refs",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    _link("blob_id", "blobs.id", primary_key=True, index=True),
    _required("optimizer", Boolean),
    sqlite_with_rowid=False,
)

# Files that no row points into any more, until they are unlinked.
condemned = _table("condemned", Column("name", Text, primary_key=True))

marks = _table(
    "marks",
    Column("checkpoint_id", Text, primary_key=True),
    Column("generation", BigInteger, primary_key=True, autoincrement=False),
    Column("event", Text, primary_key=True),
    _required("written", Boolean, index=True),
)

# Whatever lasts only while its holder renews it: jobs, leases, watchers, claims and locks.
holds = _table(
    "holds",
    Column("id", Text, primary_key=True),
    _required("kind", Text),
    _required("subject", Text),
    Column("note", Text),
    _required("process", Text),
    _required("expires", Double),
    Index("ix_tk_holds_subject", "kind", "subject"),
)

job_pins = _table(
    "job_pins",
    _link("job_id", "holds.id", primary_key=True),
    _link("blob_id", "blobs.id", primary_key=True, index=True),
)

# Jobs that were closed without a commit. A frozen writer may still add files under these ids.
dead_jobs = _table("dead_jobs", Column("id", Text, primary_key=True), _required("closed", Double))

policies = _table(
    "policies",
    Column("target", Text, primary_key=True),
    _required("rules", Typed),
    _required("version", Text),
)

events = _table(
    "events",
    Column("id", _Serial, primary_key=True),
    _required("time", Double),
    _required("actor", Text),
    _required("action", Text),
    _required("target", Text),
    Column("step", BigInteger),
    Column("checkpoint_id", Text),
    _required("reason", Text),
    Index("ix_tk_events_target", "target", "step"),
)

evaluations = _table(
    "evaluations",
    _link("checkpoint_id", "checkpoints.id", primary_key=True),
    Column("name", Text, primary_key=True),
    _required("time", Double),
    _required("metrics", Typed),
    _required("details", Typed),
    Column("error", Text),
)

outbox = _table(
    "outbox",
    Column("id", _Serial, primary_key=True),
    _link("run_id", "runs.id", index=True),
    _required("kind", Text),
    Column("checkpoint_id", Text, index=True),
    _required("time", Double),
    _required("payload", Typed),
    sqlite_autoincrement=True,
)

tokens = _table(
    "tokens",
    Column("name", Text, primary_key=True),
    _required("digest", Text),
    _required("scope", Text),
    Column("project", Text),
    _required("created", Double),
    Column("revoked", Double),
    UniqueConstraint("digest", name="uq_tk_tokens_digest"),
)
