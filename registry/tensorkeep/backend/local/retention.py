"""`Retention`, by way of `maintenance`."""

from typing import Any

from tensorkeep.backend.local.references import in_trash
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import audit, checkpoints, marks, policies, runs, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance import removal
from tensorkeep.maintenance.prune.apply import explain, prune
from tensorkeep.records import Checkpoint, Event, Plan, Trashed
from tensorkeep.refs import Target
from tensorkeep.retention.policy import Keep


class LocalRetention(Topic):
    def policies(self, target: Target | None) -> dict[str, dict[str, Any]]:
        found = self._within(target, lambda tx: policies.every(tx, target))
        return {name: stored.rules for name, stored in found.items()}

    def set_policy(self, target: Target, keep: Keep | None) -> None:
        def change(tx: Tx) -> None:
            if target.run:
                runs.get(tx, target)
            policies.put(tx, target, keep.to_dict() if keep else None)
            if keep and runs.set_retention(tx, target, True):
                audit.add(tx, "policy", target, "retention turned on")

        self.repo.open(create=target.run is None)
        self.repo.changed(change)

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
        return [entry.item for entry in self._within(target, lambda tx: trash.entries(tx, target))]

    def audit(self, target: Target | None, limit: int) -> list[Event]:
        return self._within(target, lambda tx: audit.recent(tx, target, limit))
