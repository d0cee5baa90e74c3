"""The source that reads the catalog and the store itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep.api.resolving import resolve
from tensorkeep.catalog import (
    audit,
    checkpoints,
    evaluations,
    holds,
    points,
    policies,
    runs,
    schema,
    tokens,
    trash,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.configs import redacted
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.maintenance.usage import usage
from tensorkeep.records import (
    Attachment,
    Attempt,
    Checkpoint,
    Evaluation,
    Event,
    Pass,
    Plan,
    RunInfo,
    Status,
    Trashed,
    Usage,
)
from tensorkeep.refs import Reference, Target, is_model_uri, parse_reference
from tensorkeep.store.cache import Cache
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import Wanted
from tensorkeep.vault.vault import Vault

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series
    from tensorkeep.tracking.mirror import Mirror

T = TypeVar("T")


class Direct:
    def __init__(self, vault: Vault, *, serving: bool = False) -> None:
        """If it is `serving`, its holds belong to clients, and do not end with this process."""
        self.vault = vault
        self._serving = serving

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.vault.store.url)

    @cached_property
    def mirror(self) -> "Mirror":
        from tensorkeep.tracking.mirror import Mirror

        return Mirror(self.vault)

    @property
    def local(self) -> bool:
        return self.vault.store.local

    def reference(self, ref: str) -> Reference:
        if not is_model_uri(ref):
            return parse_reference(ref)
        checkpoint_id = self.mirror.resolve(ref)
        row = self.vault.query(lambda tx: checkpoints.by_id(tx, checkpoint_id))
        if row is None:
            raise NotFoundError(
                f"{ref} points at the checkpoint {checkpoint_id}, which {self.vault.label} does "
                "not have. Check that this is the registry it was promoted from."
            )
        return parse_reference(row.checkpoint.ref)

    def _within(self, target: Target | None, ask: Callable[[Tx], T]) -> T:
        def checked(tx: Tx) -> T:
            if target and target.run:
                runs.get(tx, target)
            return ask(tx)

        return self.vault.query(checked)

    def runs(self, target: Target | None) -> list[RunInfo]:
        found = self._within(target, lambda tx: runs.describe(tx, target))
        return [replace(run, config=redacted(run.config)) for run in found]

    def attempts(self, run: Target) -> list[Attempt]:
        found = self.vault.query(lambda tx: runs.list_attempts(tx, runs.get(tx, run).id))
        return [replace(attempt, config=redacted(attempt.config)) for attempt in found]

    def checkpoints(self, run: Target) -> list[Checkpoint]:
        return [row.checkpoint for row in self._within(run, lambda tx: checkpoints.live(tx, run))]

    def attachments(self, target: Target | None) -> list[Attachment]:
        return self._within(target, lambda tx: checkpoints.attachments(tx, target))

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series":
        from tensorkeep.metrics.series import assemble

        segments = self.vault.query(lambda tx: points.read(tx, runs.get(tx, run).id, metric))
        return assemble(segments, abandoned=abandoned)

    def get(self, ref: str) -> Checkpoint:
        reference = self.reference(ref)
        return self.vault.query(lambda tx: resolve(tx, reference))

    def evaluations(self, ref: str) -> list[Evaluation]:
        reference = self.reference(ref)
        return self.vault.query(lambda tx: evaluations.of(tx, resolve(tx, reference).id))

    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        found = self._within(target, lambda tx: policies.every(tx, target))
        return {name: stored.rules for name, stored in found.items()}

    def explain(self, target: Target | None) -> Plan:
        from tensorkeep.maintenance.prune import explain

        return explain(self.vault, target, None, None)

    def trash(self, target: Target | None) -> list[Trashed]:
        return [entry.item for entry in self._within(target, lambda tx: trash.entries(tx, target))]

    def audit(self, target: Target | None, limit: int) -> list[Event]:
        return self._within(target, lambda tx: audit.recent(tx, target, limit))

    def usage(self) -> list[Usage]:
        return self.vault.query(usage)

    def status(self) -> Status:
        header, found = self.vault.query(lambda tx: (schema.header(tx), runs.find(tx, None)))
        off = [str(run.target) for run in found if not run.retention]
        last = Pass(**header.last_pass) if header.last_pass else None
        return Status(off, last, self.mirror.backlog())

    def manifest(self, checkpoint: Checkpoint) -> Manifest:
        from tensorkeep.vault.reading import read_manifest

        try:
            return read_manifest(self.vault.store, checkpoint.id)
        except CorruptError:
            # A catalog from an old backup names files that have rightly gone since.
            self.vault.check_vouched()
            raise

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        from tensorkeep.vault.reading import read_blobs

        if self.local:
            read_blobs(self.vault, wanted)
        else:
            self._cache.read(wanted, partial(read_blobs, self.vault))

    def _gated(self, hold: str, change: Callable[[Tx], T]) -> T:
        """For holds, which only ever protect, and so need no word from the store."""

        def attempt() -> T:
            self.vault.open()
            with self.vault.database.gate() as tx:
                return self._holding(tx, hold, change)

        return self.vault.database.retried(attempt)

    def _holding(self, tx: Tx, hold: str, change: Callable[[Tx], T]) -> T:
        result = change(tx)
        if self._serving:
            tokens.detach(tx, hold)
        return result

    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        reference = self.reference(ref)

        def change(tx: Tx) -> Checkpoint:
            checkpoint = resolve(tx, reference)
            holds.drop(tx, [hold])
            holds.add(tx, hold, "lease", checkpoint.id, holder)
            return checkpoint

        return self._gated(hold, change)

    def renew(self, hold: str) -> bool:
        with self.vault.database.write() as tx:
            return self._holding(tx, hold, lambda tx: holds.renew(tx, hold))

    def release(self, hold: str) -> None:
        with self.vault.database.write() as tx:
            holds.drop(tx, [hold])

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        reference = self.reference(ref)

        def change(tx: Tx) -> Checkpoint:
            ids = [resolve(tx, reference).id]
            evaluations.record(
                tx, checkpoints.by_ids(tx, ids)[ids[0]], name, metrics, details, error
            )
            # Retention acts on these results, so a backup from before them must not.
            tx.advance()
            return checkpoints.by_ids(tx, ids)[ids[0]].checkpoint

        return self.vault.changed(change)

    def watch(self, hold: str, run: Target, name: str) -> None:
        self._gated(
            hold, lambda tx: holds.add(tx, hold, "watcher", str(runs.get(tx, run).id), name)
        )

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        from tensorkeep.catalog import watchers

        return self._gated(hold, lambda tx: watchers.claim(tx, hold, runs.get(tx, run), name))
