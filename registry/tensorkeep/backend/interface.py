"""All that a registry offers, by topic. `local/` does it, and `http/` asks a server to.

Arguments and results are plain values and references are text, so that a call can cross a network.
A `target` of None is the whole registry. Any thread may call, and the work never runs on the main
one. A change brings its own side effects: the audit entry, waking the mirror, routine pruning.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tensorkeep import portable, records
from tensorkeep.annotations import Changes
from tensorkeep.metrics.chunks import Chunk
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep
from tensorkeep.store.draft import Content, Draft, Written
from tensorkeep.store.manifest import Label, Manifest
from tensorkeep.store.packs import Wanted
from tensorkeep.tasks import Progress

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series

Results = dict[str, list[tuple[int, float, float]]]
"""By metric: the step, value and time of each result, in the order of the steps."""


@dataclass(frozen=True, kw_only=True)
class StartRequest:
    """What `start_run` was given, and what only the training's own process knows."""

    token: str
    """Names this attempt. The caller makes it up, so that the request is safe to repeat."""
    target: Target
    resume: bool
    numbered: frozenset[str] | None
    """For `overwrite: false`: the run is `name_N`, but not one of these folders of the caller's."""
    config: dict[Any, Any] | None
    """None keeps the config that the run has."""
    keep: Keep | None
    signature: dict[str, Any] | None
    environment: dict[str, Any]
    mlflow_run: tuple[str, str] | None
    """The tracking URI and id of the caller's own MLflow run, which is then used."""
    tags: Changes = field(default_factory=dict)


@dataclass(frozen=True)
class RunHandle:
    """A run that is being written to."""

    id: int
    target: Target
    token: str
    """Names the attempt, which owns the run until a later one takes it. Empty for an import."""
    config: dict[Any, Any]
    signature: dict[str, Any] | None
    segment: int = 0
    """Where its points go at first. A segment has what was logged since one start or restore."""
    overwrote: bool = False
    """Whether it continues, under another config, a run that has checkpoints."""
    key: str = ""
    """Its `RunInfo.id`."""

    def label(self, step: int | None, metrics: dict[str, float], file: str | None = None) -> Label:
        run = self.target.run or ""
        return Label(self.target.project, run, step, metrics, self.config, self.signature, file)


class Runs(Protocol):
    """Runs, their attempts and their logged metrics."""

    def find(self, target: Target | None) -> list[records.RunInfo]:
        """Oldest first, with the secrets in their configs hidden."""

    def search(
        self, project: Target | None, where: str | None, sort: str | None
    ) -> list[records.RunInfo]:
        """Like `find`, but an unknown project, key or metric raises NotFoundError."""

    def check_project(self, project: str) -> None:
        """Raise NotFoundError, with the nearest names, unless it has a run."""

    def name_of(self, key: str) -> Target | None:
        """What the run with this `RunInfo.id` is called now."""

    def annotate(self, run: Target, changes: Changes) -> records.RunInfo: ...

    def rename(self, run: Target, new: Target) -> records.RunInfo: ...

    def attempts(self, run: Target) -> list[records.Attempt]: ...

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series": ...

    def results(self, run: Target) -> Results: ...

    def standings(self, project: Target | None, metric: str) -> dict[str, records.Standing]:
        """By `RunInfo.id`."""

    def start(self, request: StartRequest) -> RunHandle:
        """Start or take over a run. This creates the registry if there is none."""

    def start_import(
        self, hold: str, run: Target, config: dict[Any, Any], created: float
    ) -> RunHandle:
        """Find the run, or create it as finished. `hold` keeps other imports out of it."""

    def knows(self, run: RunHandle) -> bool:
        """Whether it was started in this registry."""

    def check_owner(self, run: RunHandle) -> None:
        """Raise ConflictError if a later attempt has taken it over."""

    def heartbeat(self, run: RunHandle) -> None: ...

    def log(self, run: RunHandle, chunks: Sequence[Chunk], *, retry: bool) -> None:
        """Store points, as parts of chunks. Those that are stored already are passed over.

        With `retry`, an outage of the database is ridden out.
        """

    def begin_segment(self, run: RunHandle, restored: Checkpoint | None) -> int:
        """The points of the new segment replace those that were logged after `restored`."""

    def end(self, run: RunHandle, status: records.RunStatus) -> None:
        """Wait for its pruning, set the status if it is still the owner, and tell MLflow."""


class Checkpoints(Protocol):
    """What the catalog says of checkpoints, and the results and names that they are given."""

    def find(self, run: Target) -> list[Checkpoint]:
        """Of a run or of a project's runs, oldest first within each, without the trash."""

    def get(self, ref: str) -> Checkpoint: ...

    def attachments(self, target: Target | None) -> list[records.Attachment]: ...

    def imported(self, target: Target) -> dict[str, list[tuple[Checkpoint, dict[str, Any]]]]:
        """By the name of each run: the checkpoints that came from files, and their origins."""

    def evaluations(self, ref: str) -> list[records.Evaluation]: ...

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        """Add to the checkpoint's evaluation of that name; with `error`, as a failure."""

    def promote(
        self,
        ref: str,
        name: str,
        alias: str | None,
        once: str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> records.ModelVersion:
        """A repeat with the same `once` gives the version that the first call made."""

    def version(self, uri: str) -> tuple[str, str | None]:
        """Of a `models:/` name: its checkpoint's `ref`, and the key that it was promoted with."""

    def versions(self, target: Target | None, refresh: bool) -> list[records.RegisteredVersion]:
        """By what MLflow said last. With `refresh`, it is asked first."""

    def children(self, ref: str) -> list[Checkpoint]:
        """Those outside the trash that have it as a parent."""


class Bytes(Protocol):
    """The contents of checkpoints and attachments, out of the store and into it."""

    def reads_survive_removal(self) -> bool:
        """Whether a read that has begun finishes even if its files are deleted."""

    def reads_are_downloads(self) -> bool: ...

    def manifest(self, checkpoint: Checkpoint) -> Manifest: ...

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        """Fill in checked bytes of the checkpoint's blobs."""

    def save(self, run: RunHandle, draft: Draft, label: Label, created: float | None) -> Checkpoint:
        """Store a checkpoint, which is durable on return. The run's policy is applied after."""

    def write_share(
        self, project: str, contents: Sequence[Content]
    ) -> AbstractContextManager[Written]:
        """One rank's part of a save. It is taken back if the block raises before a `commit`."""

    def commit(self, run: RunHandle, manifest: Manifest, shares: Sequence[Written]) -> Checkpoint:
        """Like `save`, for shares that are written. `manifest.id` must be `shares[0].job`."""


class Holds(Protocol):
    """Leases, watchers and claims. The caller makes up each id, and renews it while it works."""

    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        """Resolve the reference and keep its checkpoint, in one step."""

    def watch(self, hold: str, run: Target, name: str) -> None:
        """While the hold lasts, the run's checkpoints stay until they have that evaluation."""

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        """The oldest checkpoint that lacks that evaluation and has no live claim, now claimed.

        The flag says whether the run has ended and all of its checkpoints have the evaluation.
        If so, the run's policy is applied, since no later save will come to do that.
        """

    def renew(self, hold: str) -> bool:
        """False if it has lapsed and was dropped."""

    def release(self, hold: str) -> None:
        """After a claim that got its result, the policy of the checkpoint's run is applied."""


class Retention(Protocol):
    """Policies, pins, the trash and the audit log."""

    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        """The rules of the policies that bear on the target, by their own targets."""

    def set_policy(self, target: Target, keep: Keep | None) -> None:
        """This also turns retention on again after a rebuild."""

    def preview_policy(self, target: Target, keep: Keep | None) -> records.Plan:
        """What `apply_policy` would do now."""

    def apply_policy(self, target: Target, keep: Keep | None, expected: str | None) -> records.Plan:
        """Store it and prune by it; or do neither, unless the plan's fingerprint is `expected`."""

    def explain(self, target: Target | None) -> records.Plan:
        """The plan of the stored policies, by what MLflow said last."""

    def prune(self, target: Target | None, keep: Keep | None, dry_run: bool) -> records.Plan: ...

    def set_pinned(self, ref: str, pinned: bool) -> Checkpoint: ...

    def remove(self, ref: str) -> Checkpoint: ...

    def undelete(self, ref: str) -> Checkpoint: ...

    def trash(self, target: Target | None) -> list[records.Trashed]: ...

    def remove_run(self, run: Target, dry_run: bool) -> records.TrashedRun:
        """One that is in the trash already is left as it is."""

    def undelete_run(self, run: Target) -> records.RunInfo: ...

    def trashed_runs(self, target: Target | None) -> list[records.TrashedRun]: ...

    def audit(self, target: Target | None, limit: int) -> list[records.Event]: ...


class Copies(Protocol):
    """A run's way from one registry to another. Each call is safe to repeat, and to race."""

    def terms(self) -> portable.Terms:
        """Raises NotFoundError if there is no registry."""

    def locate(self, run: Target, ids: Sequence[str]) -> portable.Whereabouts:
        """Look for another registry's run, by the keys of its attempts and its checkpoints' ids."""

    def inventory(self, run: Target) -> portable.Inventory: ...

    def chunks(
        self, run: Target, names: Sequence[portable.ChunkName]
    ) -> list[portable.PortableChunk]: ...

    def freed(self, ids: Sequence[str]) -> list[str]:
        """Those of the checkpoints that were here, and are gone for good."""

    def receive_run(
        self, run: Target, copy: portable.PortableRun, source: str, related: bool
    ) -> None:
        """Create the run, and the registry, or bring it up to date; else raise ConflictError.

        A run that has not ended here counts as running while this is repeated. `related` says
        that the two share a checkpoint, which makes up for the attempts that a rebuild has lost.
        """

    def receive_chunks(self, run: Target, chunks: Sequence[portable.PortableChunk]) -> None: ...

    def receive_checkpoint(
        self,
        run: Target,
        copy: portable.PortableCheckpoint,
        manifest: Manifest,
        shares: Sequence[Written],
    ) -> bool:
        """Commit the shares under the manifest's own id. False if it is, or was, here already."""

    def receive_results(self, run: Target, copy: portable.PortableCheckpoint) -> None:
        """Add the pin and the results that a checkpoint has been given since it was copied."""

    def receive_policy(self, project: str, rules: dict[str, Any]) -> None:
        """Store a project's policy, unless someone has set or cleared one for it here."""

    def apply_policy(self, run: Target, spared: Sequence[str]) -> list[str]:
        """Prune as after a save, but not the checkpoints with these ids. Returns the warnings."""

    def end_run(self, run: Target, copy: portable.PortableRun) -> None:
        """Give the run the status that it ended with in the source."""


class Upkeep(Protocol):
    """Looking after the registry as a whole."""

    def usage(self) -> list[records.Usage]: ...

    def status(self) -> records.Status: ...

    def sync(self, forget: bool) -> records.SyncReport: ...

    def gc(self, empty_trash: bool) -> records.GcReport: ...

    def compact(self) -> records.CompactReport: ...

    def verify(self, progress: Progress | None) -> records.VerifyReport: ...

    def rebuild(self) -> records.RebuildReport: ...

    def run_pass(self) -> records.Pass | None:
        """One pass of scheduled maintenance; None if another scheduler is at work."""


class Admin(Protocol):
    """Setting a registry up, and saying who may use its server."""

    def initialize(self) -> bool:
        """True if the registry is new. An MLflow that was given replaces the one remembered."""

    def migrate(self) -> tuple[str, str]:
        """The schema's revision before and after."""

    def store_url(self) -> str:
        """Raises NotFoundError if there is no registry."""

    def mlflow_uri(self) -> str | None: ...

    def permissions(self) -> records.Permissions:
        """Those of whoever asks."""

    def tokens(self) -> list[records.Token]: ...

    def create_token(
        self, name: str, scope: records.TokenScope, project: str | None, hide_secrets: bool
    ) -> str:
        """Returns the secret, of which only a hash is stored."""

    def revoke_token(self, name: str) -> None: ...


@dataclass(frozen=True)
class Backend:
    label: str
    """The registry's URL without its secrets, for messages."""
    runs: Runs
    checkpoints: Checkpoints
    bytes: Bytes
    holds: Holds
    retention: Retention
    copies: Copies
    upkeep: Upkeep
    admin: Admin
