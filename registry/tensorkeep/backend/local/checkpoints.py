"""`Checkpoints`, in the catalog and in MLflow's Model Registry."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorkeep.backend.leases import leased
from tensorkeep.backend.local.bytes import LocalBytes
from tensorkeep.backend.local.holds import LocalHolds
from tensorkeep.backend.local.references import of_version, resolve
from tensorkeep.backend.local.topic import Topic
from tensorkeep.backend.reads import damaged
from tensorkeep.catalog import checkpoints, evaluations, runs, versions
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import CorruptError
from tensorkeep.maintenance.removal import current, outside_trash
from tensorkeep.records import Attachment, Checkpoint, Evaluation, ModelVersion, RegisteredVersion
from tensorkeep.refs import Target


class LocalCheckpoints(Topic):
    def find(self, run: Target) -> list[Checkpoint]:
        def ask(tx: Tx) -> list[checkpoints.Row]:
            runs.get(tx, run) if run.run else runs.check_project(tx, run.project)
            return checkpoints.live(tx, run)

        return [row.checkpoint for row in self.repo.query(ask)]

    def get(self, ref: str) -> Checkpoint:
        return self._get(ref)

    def attachments(self, target: Target | None) -> list[Attachment]:
        return self._within(target, lambda tx: checkpoints.attachments(tx, target))

    def imported(self, target: Target) -> dict[str, list[tuple[Checkpoint, dict[str, Any]]]]:
        def of(tx: Tx, run_id: int) -> list[tuple[Checkpoint, dict[str, Any]]]:
            origins = checkpoints.origins(tx, run_id)
            return [(r.checkpoint, origins[i]) for i, r in checkpoints.by_ids(tx, origins).items()]

        return self.repo.query(lambda tx: {r.name: of(tx, r.id) for r in runs.find(tx, target)})

    def evaluations(self, ref: str) -> list[Evaluation]:
        reference = self._parse(ref)
        return self.repo.query(lambda tx: evaluations.of(tx, resolve(tx, reference).id))

    def record(
        self,
        ref: str,
        metrics: Mapping[str, float],
        name: str,
        details: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> Checkpoint:
        reference = self._parse(ref)

        def change(tx: Tx) -> Checkpoint:
            checkpoint = resolve(tx, reference)
            evaluations.record(tx, current(tx, checkpoint), name, metrics, details, error)
            # A new generation makes older backups read-only, so none prunes without these results.
            tx.advance()
            return current(tx, checkpoint).checkpoint

        return self.repo.changed(change)

    def promote(
        self,
        ref: str,
        name: str,
        alias: str | None,
        once: str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> ModelVersion:
        holds = LocalHolds(self.repo, self.mirror, self.pruning)
        with leased(holds, ref) as checkpoint:
            if key is not None or model is not None:
                self._check_choice(checkpoint, key, model)
            with self.repo.change() as tx:
                outside_trash(tx, checkpoint)
                self.mirror.settings.remember(tx)
            return self.mirror.promote(checkpoint, name, alias, once, key, model)

    def version(self, uri: str) -> tuple[str, str | None]:
        return of_version(self.repo, self.mirror, uri)

    def versions(self, target: Target | None, refresh: bool) -> list[RegisteredVersion]:
        if refresh:
            self.mirror.refresh()
        return self._within(target, lambda tx: versions.find(tx, target), with_trash=True)

    def children(self, ref: str) -> list[Checkpoint]:
        reference = self._parse(ref)
        return self.repo.query(lambda tx: checkpoints.children(tx, resolve(tx, reference).id))

    def _check_choice(self, checkpoint: Checkpoint, key: str | None, model: str | None) -> None:
        from tensorkeep.tracking import model_folder
        from tensorkeep.weights.stored_checkpoint import StoredCheckpoint

        contents = LocalBytes(self.repo, self.mirror, self.pruning)
        try:
            manifest = contents.manifest(checkpoint)
        except CorruptError as error:
            raise damaged(checkpoint, error) from error
        stored = StoredCheckpoint(checkpoint, manifest, partial(contents.read, checkpoint))
        model_folder.check(stored, key, model)
