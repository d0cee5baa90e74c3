"""`Copies`, in the catalog."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from blake3 import blake3

from tensorkeep import portable
from tensorkeep.backend.local.copy_checks import check_checkpoint, check_chunks, check_run
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import (
    checkpoints,
    copies,
    holds,
    inventory,
    jobs,
    marks,
    runs,
    schema,
    standings,
)
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, UnavailableError
from tensorkeep.maintenance import debris
from tensorkeep.maintenance.prune import apply
from tensorkeep.portable import PortableCheckpoint, PortableChunk, PortableRun
from tensorkeep.refs import Target
from tensorkeep.repository import commits
from tensorkeep.retention.policy import from_rules
from tensorkeep.store.draft import Written
from tensorkeep.store.manifest import Manifest


class LocalCopies(Topic):
    def terms(self) -> portable.Terms:
        store = self.repo.store
        where = store.url if store.remote else os.path.realpath(store.url)
        place = ascii((self.repo.query(schema.header).id, where))
        return portable.Terms(blake3(place.encode()).hexdigest(16))

    def locate(self, run: Target, ids: Sequence[str]) -> portable.Whereabouts:
        return self.repo.query(lambda tx: inventory.locate(tx, run, ids))

    def inventory(self, run: Target) -> portable.Inventory:
        return self.repo.query(lambda tx: inventory.of(tx, runs.get(tx, run)))

    def chunks(self, run: Target, names: Sequence[portable.ChunkName]) -> list[PortableChunk]:
        return self.repo.query(lambda tx: inventory.read_chunks(tx, runs.get(tx, run), names))

    def freed(self, ids: Sequence[str]) -> list[str]:
        return sorted(self.repo.query(lambda tx: marks.freed(tx, ids)))

    def receive_run(self, run: Target, copy: PortableRun, source: str, related: bool) -> None:
        def change(tx: Tx) -> None:
            self.mirror.settings.remember(tx)
            copies.merge_run(tx, run, copy, source, related)

        check_run(copy)
        self.repo.open(create=True)
        # The files of a copy that was killed may have left no room for this one.
        with suppress(UnavailableError):
            debris.clear(self.repo)
        self.repo.changed(change)

    def receive_chunks(self, run: Target, chunks: Sequence[PortableChunk]) -> None:
        check_chunks(chunks)
        self.repo.changed(lambda tx: copies.merge_chunks(tx, runs.get(tx, run), chunks))

    def receive_checkpoint(
        self, run: Target, copy: PortableCheckpoint, manifest: Manifest, shares: Sequence[Written]
    ) -> bool:
        label = replace(manifest.label, project=run.project, run=run.run or "")

        def change(tx: Tx) -> bool:
            own, row = runs.get(tx, run), checkpoints.by_id(tx, copy.id)
            if (row and row.run_id == own.id) or marks.freed(tx, [copy.id]):
                # A repeat after a lost connection finds that its jobs have completed.
                return not any(_is_job(tx, share.job) for share in shares)
            if row or _is_job(tx, copy.id) or runs.by_key(tx, copy.id):
                raise ConflictError(
                    f"{run}@{label.step} was not copied: its id {copy.id} names something else "
                    "in the target. Export it, and import the file."
                )
            commits.add_written(tx, shares)
            copies.add_checkpoint(tx, own, copy, replace(manifest, label=label))
            return True

        check_checkpoint(copy)
        return self.repo.changed(change)

    def receive_results(self, run: Target, copy: PortableCheckpoint) -> None:
        check_checkpoint(copy)
        self.repo.changed(lambda tx: copies.merge_checkpoint(tx, runs.get(tx, run), copy))

    def receive_policy(self, project: str, rules: dict[str, Any]) -> None:
        checked = from_rules(rules).to_dict()
        self.repo.open(create=True)
        self.repo.changed(lambda tx: copies.merge_policy(tx, Target(project), checked))

    def apply_policy(self, run: Target, spared: Sequence[str]) -> list[str]:
        run_id = self.repo.query(lambda tx: runs.get(tx, run)).id
        return apply.routine(self.repo, run_id, self.mirror.registered, spared)

    def end_run(self, run: Target, copy: PortableRun) -> None:
        check_run(copy)

        def change(tx: Tx) -> None:
            copies.end_run(tx, row := runs.get(tx, run), copy)
            standings.settle(tx, row.id)

        self.repo.changed(change)


def _is_job(tx: Tx, job: str) -> bool:
    """Whether files under this id belong to a job that has not committed."""
    return holds.exists(tx, job) or jobs.is_dead(tx, job)
