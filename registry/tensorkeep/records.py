"""The plain values that calls return. Sizes are in bytes and times are in UTC."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform, get_args

RunStatus = Literal["running", "finished", "failed", "interrupted", "lost"]
TokenScope = Literal["read", "evaluate", "train", "manage"]
T = TypeVar("T")


def moment(seconds: float) -> datetime:
    """The UTC time of a count of seconds since the epoch."""
    return datetime.fromtimestamp(seconds, UTC)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*shown: str, eq: bool = True) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass whose repr is one short line, for notebooks.

    The repr has the fields in `shown`, by default all, except those that are at their default.
    It rounds and cuts values, so it cannot tell whether two records are equal.
    """

    def short_repr(self: Any) -> str:
        defaults = {each.name: each.default for each in fields(self)}
        parts = [str(self)] if isinstance(self, Checkpoint) else []
        for name in shown or defaults:
            if defaults[name] is MISSING or defaults[name] != getattr(self, name):
                parts.append(f"{name}={_short(getattr(self, name))}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def decorate(cls: Any) -> Any:
        cls.__repr__ = short_repr
        return dataclass(frozen=True, eq=eq)(cls)

    return decorate


def _short(value: Any) -> str:
    match value:
        case str():
            return repr(value if len(value) <= 80 else f"{value[:79]}…")
        case float():
            return f"{value:.5g}"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        case [first, *_] if is_dataclass(first):
            return f"<{len(value):,} {type(first).__name__}{'s' if len(value) > 1 else ''}>"
        case Mapping() if all(isinstance(item, float) for item in value.values()):
            pairs = (f"{_short(key)}: {_short(item)}" for key, item in value.items())
            return f"{{{_cut(pairs, len(value))}}}"
        case Mapping():  # Not metrics. The values of a config may be long, or secret.
            return f"{{{_cut(map(_short, value), len(value))}}}"
        case Collection():
            items = _cut(map(_short, value), len(value))
            return f"({items}{',' * (len(value) == 1)})" if type(value) is tuple else f"[{items}]"
    return str(value)


def _cut(items: Iterable[str], count: int) -> str:
    """Join the first of `count` items, as many as fit in 40 characters, and count the rest."""
    kept: list[str] = []
    for item in items:
        if kept and len(", ".join([*kept, item])) > 40:
            return ", ".join([*kept, f"… {count - len(kept):,} more"])
        kept.append(item)
    return ", ".join(kept)


@record("metrics", "size", "created", "pinned", "slimmed", "trashed")
class Checkpoint:
    """One saved state of a run. Any call that takes a reference takes this too.

    Attributes:
        id: Unique in the registry, and never used again.
        project: The project of its run.
        run: The name of its run, without the project.
        step: The step that it was saved or imported at.
        metrics: The metrics given to `save`, and the results recorded since.
        size: The bytes of its tensors, before deduplication and compaction.
        created: When it was saved; if it was imported, when its file was last changed.
        pinned: Whether it stays whatever the policy says.
        slimmed: Whether its optimizer's state was removed.
        trashed: Whether it is in the trash.
        parents: The `ref`s of what it came from: the checkpoint of another run that its run was
            restored from, or those that were averaged. They may have been removed since.
        ref: The reference that names this checkpoint and no other, also after a rename.
    """

    id: str
    project: str
    run: str
    step: int
    # Left out of comparisons, where a NaN would make a checkpoint differ from itself.
    metrics: dict[str, float] = field(compare=False)
    size: int
    created: datetime
    pinned: bool = False
    slimmed: bool = False
    trashed: bool = False
    parents: tuple[str, ...] = ()
    ref: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.run}@id:{self.id}")

    def __str__(self) -> str:
        return f"{self.project}/{self.run}@{self.step}"


@record("ref", "status", "score", "last_step", "checkpoints", "metrics", "updated")
class RunInfo:
    """A run as it stands now.

    Attributes:
        project: The project that it belongs to.
        name: Its name, without the project.
        status: `running`, `finished` or `failed`; `interrupted` if it was asked to stop, or ended
            by Ctrl-C; or `lost` if its process died, or stopped sending heartbeats, before closing
            it.
        created: When it first started.
        updated: When it last logged or saved.
        config: Its config, with secrets hidden.
        last_step: The step that it last logged or saved at, whichever is higher; None before
            either. An earlier attempt's checkpoint stops counting once a later attempt has logged.
        metrics: The value last logged for each metric.
        lowest: Each metric's least finite value ever logged, abandoned points included.
        highest: Each metric's greatest finite value ever logged, abandoned points included.
        checkpoints: How many checkpoints it has outside the trash.
        size: The bytes of those checkpoints' tensors, before deduplication and compaction.
        mlflow_run_id: The MLflow run that mirrors it; None while there is none.
        signature: The arguments of its `Signature`, as a dict; None if it has none.
        tags: Its tags, which are text by name.
        note: What someone has written about it; None if nothing.
        results: Of each metric that was recorded on a checkpoint or imported with one, the value
            at the highest step. It stays when that checkpoint goes.
        score: The value that `sort` ranked it by; None without one.
        id: Unique in the registry. Unlike its name, it never changes.
        ref: `project/name`, which calls that take a run accept.
    """

    project: str
    name: str
    status: RunStatus
    created: datetime
    updated: datetime
    config: dict[Any, Any] = field(hash=False)
    last_step: int | None
    metrics: dict[str, float] = field(hash=False)
    lowest: dict[str, float] = field(hash=False)
    highest: dict[str, float] = field(hash=False)
    checkpoints: int
    size: int
    mlflow_run_id: str | None
    signature: dict[str, Any] | None = field(hash=False)
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    note: str | None = None
    results: dict[str, float] = field(default_factory=dict, hash=False)
    score: float | None = field(default=None, compare=False)
    id: str = ""
    ref: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.name}")


@record("ref", "checkpoints", "size", "expires")
class TrashedRun:
    """A run in the trash, which `undelete_run` brings back.

    Attributes:
        project: The project that it belongs to.
        name: Its name, which stays taken while it is in the trash.
        checkpoints: How many checkpoints went with it.
        size: The bytes of those and of its attachments, before deduplication and compaction.
        removed: When it went to the trash.
        expires: When `gc` may free it.
        ref: `project/name`.
    """

    project: str
    name: str
    checkpoints: int
    size: int
    removed: datetime
    expires: datetime
    ref: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.name}")


@record("started", "restored_step", "config")
class Attempt:
    """One start or resumption of a run.

    Attributes:
        started: When `start_run` was called.
        config: The config that it ran under.
        environment: Its `host`, `git_commit`, `command` and the libraries' `versions`.
        restored_step: The step of the checkpoint that it restored; None if it restored none.
    """

    started: datetime
    config: dict[Any, Any]
    environment: dict[str, Any]
    restored_step: int | None


@record("project", "run", "name", "step", "size")
class Attachment:
    """A file that is stored with a run.

    Attributes:
        id: Unique in the registry, which its name need not be.
        project: The project of its run.
        run: The name of its run, without the project.
        name: The name of the file that was attached, or the one given to `log_samples`.
        step: The step that it belongs to; None if none was given.
        size: The bytes of the file.
        created: When it was attached.
        samples: Whether it is an HDF5 file, which `Samples` and `Inspector` open.
        ref: The reference that `undelete` and `tensorkeep rm` take for it.
    """

    id: str
    project: str
    run: str
    name: str
    step: int | None
    size: int
    created: datetime
    samples: bool = True
    ref: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ref", f"{self.project}/{self.run}@id:{self.id}")


class Point(NamedTuple):
    """One logged value of a metric.

    Attributes:
        step: The step that it was logged at.
        value: The value as logged, so it may be NaN or infinite.
    """

    step: int
    value: float


class Standing(NamedTuple):
    """Where a run stands by one metric, from `Registry.standings`. Each is None if there is none.

    Attributes:
        last: The end of its logged line; without one, the result at the highest step.
        low: The least finite value of that line and of the results.
        high: The greatest.
    """

    last: float | None = None
    low: float | None = None
    high: float | None = None

    def best(self, direction: Literal["min", "max"]) -> float | None:
        """Give the value that `sort` ranks by.

        Args:
            direction: `min` if lower is better, else `max`.

        Returns:
            `low` or `high`.
        """
        return self.low if direction == "min" else self.high


@record()
class Summary:
    """Statistics of a metric's finite values, from `Stats` or `Series.summary`.

    Attributes:
        count: How many finite values there were, each counted by its weight.
        mean: Their mean. It is NaN without finite values, as are `std`, `min` and `max`.
        std: Their standard deviation, as a population.
        min: The least finite value.
        max: The greatest finite value.
        last: The latest value, finite or not.
        nonfinite: How many values were NaN or infinite.
    """

    count: int
    mean: float
    std: float
    min: float
    max: float
    last: float
    nonfinite: int


class LoadReport(NamedTuple):
    """The names that did not match in a `load_into`.

    Attributes:
        missing: The model has these and the checkpoint does not, so they are unchanged.
        unexpected: The checkpoint has these and the model did not take them.
    """

    missing: list[str]
    unexpected: list[str]


@record("name", "dtype", "shape", "size")
class TensorInfo:
    """A stored tensor, without its values.

    Attributes:
        name: Its path in the state as saved, such as `model/module.fc.weight`.
        normalized: The name it is served under, if it is one of the model's weights.
        dtype: The type of its elements, such as `float32`.
        shape: Its length along each axis.
        size: Its bytes, before deduplication and compaction.
        entry: The state dict that it is part of, as `key` takes it; None if there is none, or that
            is the whole state.
    """

    name: str
    normalized: str | None
    dtype: str
    shape: tuple[int, ...]
    size: int
    entry: str | None = None


@record("min", "max", "mean", "std", "nan", "infinite")
class TensorSummary:
    """Statistics of a stored tensor's finite values, from `Registry.tensor_summary`.

    Attributes:
        nan: How many elements are NaN.
        infinite: How many elements are infinite.
        min: The least finite value. NaN if there is none, as are `max`, `mean` and `std`.
        max: The greatest finite value.
        mean: The mean of the finite values.
        std: Their standard deviation, as a population.
        edges: The bounds of the histogram's bins, in rising order.
        counts: How many values fall in each bin: `counts[i]` lie between `edges[i]` and `edges[i +
            1]`.
    """

    nan: int
    infinite: int
    min: float
    max: float
    mean: float
    std: float
    edges: list[float]
    counts: list[int]


@record("name", "change", "before", "after", "relative")
class TensorChange:
    """How one tensor differs from the first checkpoint to the second.

    Attributes:
        name: The weight's normalized name. Where there is no one model, or `whole` finds more, it
            is a path in the state.
        change: `same`, `changed` or `reshaped`; `added` if it is only in the second checkpoint, and
            `removed` if only in the first.
        before: Its shape in the first checkpoint; None if it was added.
        after: Its shape in the second checkpoint; None if it was removed.
        distance: The L2 norm of the difference.
        relative: `distance` over the norm of the first tensor; None if that is zero.
        largest: The largest change of one element.
        nonfinite: How many of its values are NaN or infinite in the second checkpoint. None if it
            was removed, or was not read: unchanged tensors are read up to 256 MiB in all.
    """

    name: str
    change: Literal["added", "removed", "reshaped", "changed", "same"]
    before: tuple[int, ...] | None
    after: tuple[int, ...] | None
    distance: float | None = None
    relative: float | None = None
    largest: float | None = None
    nonfinite: int | None = None


@record()
class Diff:
    """Two checkpoints, as `Registry.diff` compared them.

    Attributes:
        a: The first checkpoint.
        b: The second checkpoint.
        tensors: An entry for each tensor that was compared, those that are the same included.
        config: The values in `a` and in `b` of each dotted key that differs, with None on the side
            that lacks the key.
        left_out: How many tensors of `b` were not compared, such as another model's or an
            optimizer's.
    """

    a: Checkpoint
    b: Checkpoint
    tensors: list[TensorChange]
    config: dict[str, tuple[Any, Any]]
    left_out: int = 0

    def most_moved(self) -> list[TensorChange]:
        """Order the tensors by how much their change should worry.

        Returns:
            Those with NaN or infinities; those that were added, removed or reshaped; the changed,
            by `relative`; those that were zero, by `distance`; and the same.
        """

        def place(tensor: TensorChange) -> tuple[int, float]:
            if tensor.nonfinite:
                return 0, 0
            if tensor.distance is None:
                return 2, 0
            if not math.isfinite(tensor.distance + (tensor.relative or 0)):
                return 1, 0
            if tensor.change == "same":
                return 5, 0
            return (4, -tensor.distance) if tensor.relative is None else (3, -tensor.relative)

        return sorted(self.tensors, key=place)


@record()
class Decision:
    """What a plan, or a report of `gc`, says of one checkpoint.

    Attributes:
        checkpoint: The checkpoint that it is about.
        reasons: Why it is kept, removed or slimmed, in words.
    """

    checkpoint: Checkpoint
    reasons: tuple[str, ...]


@record()
class Discard:
    """An attachment that a plan removes.

    Attributes:
        attachment: The attachment that it is about.
        reason: Why it is removed, in words.
    """

    attachment: Attachment
    reason: str


@record()
class Plan:
    """What `Registry.prune` did or would do. Every checkpoint is in `kept` or in `removed`.

    Attributes:
        kept: The checkpoints that stay.
        removed: The checkpoints that go to the trash.
        slimmed: The checkpoints whose optimizer's state goes to the trash. They are in `kept` too.
        bytes_freed: The bytes that the store gives back once the removals have left the trash.
        warnings: What the user should know about the plan, in words.
        attachments: The attachments that go to the trash.
    """

    kept: list[Decision] = field(default_factory=list)
    removed: list[Decision] = field(default_factory=list)
    slimmed: list[Decision] = field(default_factory=list)
    bytes_freed: int = 0
    warnings: list[str] = field(default_factory=list)
    attachments: list[Discard] = field(default_factory=list)

    def fates(self) -> list[tuple[Literal["remove", "slim", "keep"], Decision]]:
        """List each checkpoint once, with what happens to it.

        Returns:
            Those that are removed, then those that stay. For one that is slimmed, the reason for
            that comes after the reasons for keeping it.
        """
        slimmed = {each.checkpoint.id: each.reasons for each in self.slimmed}
        return [
            *(("remove", each) for each in self.removed),
            *(
                ("slim", Decision(each.checkpoint, each.reasons + why))
                if (why := slimmed.get(each.checkpoint.id))
                else ("keep", each)
                for each in self.kept
            ),
        ]


@record("checkpoint", "attachment", "part", "expires", "reason")
class Trashed:
    """Something in the trash, which `undelete` brings back.

    Attributes:
        checkpoint: The checkpoint that was removed or slimmed. For an attachment, this has its
            run, step, size and `ref`.
        part: `checkpoint` for all of it; `optimizer` for what slimming took.
        removed: When it went to the trash.
        expires: When `gc` may free it. What a run pruned by itself can go sooner.
        reason: Why it was removed, in words.
        attachment: The name of the attachment, if it is one.
    """

    checkpoint: Checkpoint
    part: Literal["checkpoint", "optimizer"]
    removed: datetime
    expires: datetime
    reason: str
    attachment: str | None = None


@record("time", "actor", "action", "target", "step", "reason")
class Event:
    """One line of the audit log.

    Attributes:
        time: When it happened.
        actor: Who did it: `user@host`, or `token NAME` for a server's client.
        action: What was done, such as `remove`, `slim`, `undelete`, `pin`, `unpin`, `policy`,
            `annotate`, `rename`, `remove run`, `undelete run` or `free run`.
        target: The run or project that it concerns, by its name then; empty for the whole registry.
        step: The checkpoint's step; None if it concerns no checkpoint.
        checkpoint_id: The checkpoint's id; None if it concerns no checkpoint.
        reason: Why, or what was set, in words.
    """

    time: datetime
    actor: str
    action: str
    target: str
    step: int | None
    checkpoint_id: str | None
    reason: str


@record()
class Usage:
    """The space of a run, of a project (`run` is None) or of the registry (both are None).

    Attributes:
        project: The project; None in the row of the whole registry.
        run: The run's name; None in the row of a project or of the registry.
        checkpoints: How many checkpoints it has outside the trash.
        logical: The bytes that one file per checkpoint would take.
        stored: The bytes that the store holds for it, with each shared tensor counted once.
        unique: The part of `stored` that nothing else needs.
        trash: The bytes that only its trash still holds.
        debris: The bytes that killed writers left behind, which `gc` frees. Only the registry's row
            has any.
    """

    project: str | None
    run: str | None
    checkpoints: int
    logical: int
    stored: int
    unique: int
    trash: int
    debris: int = 0


@record()
class GcReport:
    """What `gc` did.

    Attributes:
        bytes_freed: The bytes that the store gave back.
        emptied: How many checkpoints, optimizer states and attachments left the trash for good.
        repacked: How many packs were written again without their dead bytes.
        dead_jobs: How many abandoned writes, such as killed saves, were closed.
        unknown: Files in the store that the catalog does not know. They are never deleted.
        runs: How many runs left the trash for good.
        stayed: What was due to go and did not, with the reasons. It is still in the trash, unless
            it was undeleted for being pinned or registered.
    """

    bytes_freed: int
    emptied: int
    repacked: int
    dead_jobs: int
    unknown: list[str]
    runs: int = 0
    stayed: list[Decision] = field(default_factory=list)


@record()
class CompactReport:
    """What `compact` did.

    Attributes:
        tensors: How many tensors were stored again as differences from another checkpoint's.
        bytes_freed: The bytes that the store gave back.
    """

    tensors: int
    bytes_freed: int


@record()
class CopyReport:
    """What `copy` did.

    Attributes:
        runs: How many runs it brought up to date.
        checkpoints: Those that it copied, in that order.
        attachments: How many attachments it copied.
        points: How many logged points it copied.
        bytes_moved: The bytes of the tensors and attachments that the target lacked.
        present: How many checkpoints and attachments the target had already.
        removed: How many were left out because the target has removed them.
    """

    runs: int
    checkpoints: list[Checkpoint]
    attachments: int
    points: int
    bytes_moved: int
    present: int
    removed: int


@record()
class Damage:
    """A checkpoint that `verify` could not read whole.

    Attributes:
        checkpoint: The damaged checkpoint.
        tensors: The names of its damaged tensors. Empty if the manifest itself is damaged.
        cause: What is wrong, in words.
    """

    checkpoint: Checkpoint
    tensors: list[str]
    cause: str


@record()
class VerifyReport:
    """What `verify` found.

    Attributes:
        bytes_checked: The size of the packs that were read.
        damaged: An entry for each checkpoint that is damaged.
        problems: Damage outside any checkpoint's tensors, such as to a pack's index or attached
            samples.
        ok: Whether `damaged` and `problems` are both empty.
    """

    bytes_checked: int
    damaged: list[Damage]
    problems: list[str]
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", not self.damaged and not self.problems)


@record()
class RebuildReport:
    """What the catalog holds after `rebuild`.

    Attributes:
        runs: How many runs.
        checkpoints: How many checkpoints outside the trash.
        trashed: How many checkpoints in the trash.
        problems: What in the store could not be read or taken up, in words.
        lost: The kinds of facts that only the catalog held.
    """

    runs: int
    checkpoints: int
    trashed: int
    problems: list[str]
    lost: list[str]


@record()
class SyncReport:
    """What `sync` did.

    Attributes:
        sent: How many waiting messages were delivered to MLflow.
        left: How many still wait.
    """

    sent: int
    left: int


@record()
class ModelVersion:
    """A version in MLflow's Model Registry, as `promote` made it.

    Attributes:
        name: The registered model's name.
        version: The number that MLflow gave it.
        alias: The alias that now points at it; None if none was asked for.
        checkpoint: The checkpoint that it serves.
        key: The entry of the state that it serves; None if none was chosen.
        model: The function that builds its model; None if it is no pyfunc model.
    """

    name: str
    version: int
    alias: str | None
    checkpoint: Checkpoint
    key: str | None = None
    model: str | None = None


@record("name", "version", "aliases", "checkpoint", "confirmed")
class RegisteredVersion:
    """A version in MLflow's Model Registry, however it was made, as MLflow last described it.

    Attributes:
        name: The registered model's name.
        version: The number that MLflow gave it.
        aliases: The aliases that point at it.
        checkpoint: The checkpoint that it serves.
        key: The entry of the state that it serves; None if none was chosen.
        model: The function that builds its model; None if it is no pyfunc model.
        created: When it was made. None if only its name and number are known so far, in which case
            `aliases`, `key` and `model` are empty too.
        confirmed: When MLflow last said that it exists; None if an earlier release heard that.
    """

    name: str
    version: int
    aliases: tuple[str, ...]
    checkpoint: Checkpoint
    key: str | None
    model: str | None
    created: datetime | None
    confirmed: datetime | None


@record("name", "status", "time", "metrics", "error")
class Evaluation:
    """One set of results for a checkpoint, or an attempt to get them.

    Attributes:
        name: The name that tells it from the checkpoint's other evaluations; `record` for
            `Registry.record`.
        status: `done` or `failed`; or `running` while an evaluator has claimed the checkpoint.
        time: When it ended; while it runs, when it was looked up.
        metrics: Its results. Empty unless it is done.
        details: What else the evaluator reported, such as a confusion matrix.
        error: Why it failed; None otherwise.
    """

    name: str
    status: Literal["running", "done", "failed"]
    time: datetime
    metrics: dict[str, float]
    details: dict[str, Any]
    error: str | None


@record("finished", "removed", "slimmed", "bytes_freed", "failures")
class Pass:
    """One round of scheduled maintenance, as `Status.last_pass` gives it.

    Attributes:
        started: When it began.
        finished: When it ended.
        removed: How many checkpoints its pruning moved to the trash.
        slimmed: How many checkpoints lost their optimizer's state.
        bytes_freed: The bytes that its `gc` and compaction gave back.
        bytes_verified: The bytes of the store that it checked.
        failures: Each step that failed, with its error. The other steps went on.
    """

    started: datetime
    finished: datetime
    removed: int
    slimmed: int
    bytes_freed: int
    bytes_verified: int
    failures: list[str]


@record()
class Status:
    """How the registry's upkeep stands.

    Attributes:
        retention_off: The runs that are not pruned since a rebuild, until a policy is set for them.
        last_pass: The latest scheduled maintenance; None if there has been none.
        mlflow_backlog: How many messages wait to be sent to MLflow.
    """

    retention_off: list[str]
    last_pass: Pass | None
    mlflow_backlog: int


@record()
class Permissions:
    """What a `Registry` may do.

    Attributes:
        scope: That of its token; `manage` for a direct connection.
        project: The only project that its token reaches; None if it reaches all.
        direct: Whether it is connected without a server, as `gc`, `compact`, `verify` and `rebuild`
            need.
    """

    scope: TokenScope
    project: str | None
    direct: bool

    def allows(self, scope: TokenScope) -> bool:
        """Tell whether the calls of a scope are allowed.

        Args:
            scope: `read`, `evaluate`, `train` or `manage`. Each includes those before it.

        Returns:
            Whether `scope` is its own, or comes before that.
        """
        order = get_args(TokenScope)
        return scope in order[: order.index(self.scope) + 1]


@record()
class Token:
    """One of the server's tokens, without its secret. Only the commands show these."""

    name: str
    scope: TokenScope
    project: str | None
    created: datetime
    revoked: datetime | None
    hide_secrets: bool = False
