"""`Retention`, by way of `maintenance`."""

from typing import Any

from tensorkeep.backend.local.references import in_trash
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import audit, checkpoints, listing, marks, policies, run_trash, runs, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import NotFoundError
from tensorkeep.maintenance import removal
from tensorkeep.maintenance.prune import drafts
from tensorkeep.maintenance.prune.apply import explain, prune
from tensorkeep.records import Checkpoint, Event, Plan, RunInfo, Trashed, TrashedRun
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep, check_fits


class LocalRetention(Topic):
    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        found = self._within(target, lambda tx: policies.every(tx, target))
        return {name: stored.rules for name, stored in found.items()}

    def set_policy(self, target: Target, keep: Keep | None) -> None:
        check_fits(keep, target)
        self.repo.open(create=target.run is None)
        self.repo.changed(lambda tx: drafts.store(tx, target, keep))

    def preview_policy(self, target: Target, keep: Keep | None) -> Plan:
        return drafts.preview(self.repo, target, keep, self.mirror.registered)

    def apply_policy(self, target: Target, keep: Keep | None, expected: str | None) -> Plan:
        return drafts.apply(self.repo, target, keep, expected, self.mirror.registered)

    def explain(self, target: Target | None) -> Plan:
        return explain(self.repo, target, None, None)

    def prune(self, target: Target | None, keep: Keep | None, dry_run: bool) -> Plan:
        return (explain if dry_run else prune)(self.repo, target, keep, self.mirror.registered)

    def set_pinned(self, ref: str, pinned: bool) -> Checkpoint:
        checkpoint = self._get(ref)

        def change(tx: Tx) -> Checkpoint:
            row = (removal.outside_trash if pinned else removal.current)(tx, checkpoint)
            if row.checkpoint.pinned != pinned:
                checkpoints.update(tx, [checkpoint.id], pinned=pinned)
                marks.add(tx, [checkpoint.id], marks.PINNED if pinned else marks.UNPINNED)
                audit.add_all(tx, "pin" if pinned else "unpin", [(checkpoint, removal.BY_HAND)])
            return removal.current(tx, checkpoint).checkpoint

        return self.repo.changed(change)

    def remove(self, ref: str) -> Checkpoint:
        return removal.remove(self.repo, self._get(ref), self.mirror.registered)

    def undelete(self, ref: str) -> Checkpoint:
        reference = self._parse(ref)
        return removal.undelete(self.repo, self.repo.query(lambda tx: in_trash(tx, reference)))

    def trash(self, target: Target | None) -> list[Trashed]:
        found = self._within(target, lambda tx: trash.entries(tx, target), with_trash=True)
        return [entry.item for entry in found]

    def remove_run(self, run: Target, dry_run: bool) -> TrashedRun:
        row = self.repo.query(lambda tx: runs.get(tx, run, with_trash=True))
        return removal.remove_run(self.repo, row.id, self.mirror.registered, dry_run=dry_run)

    def undelete_run(self, run: Target) -> RunInfo:
        found = self.repo.query(lambda tx: runs.get(tx, run, with_trash=True))
        if found.removed is None:
            raise NotFoundError(f"Run {run} is not in the trash.")

        def change(tx: Tx) -> RunInfo:
            if (row := runs.by_id(tx, found.id)).removed is not None:
                run_trash.take_back(tx, row, removal.BY_HAND)
            return listing.find(tx, row.target)[0]

        return self.repo.changed(change)

    def trashed_runs(self, target: Target | None) -> list[TrashedRun]:
        return self._within(target, lambda tx: run_trash.entries(tx, target), with_trash=True)

    def audit(self, target: Target | None, limit: int) -> list[Event]:
        return self.repo.query(lambda tx: audit.recent(tx, target, limit))
