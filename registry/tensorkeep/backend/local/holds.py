"""`Holds`, in the catalog."""

from tensorkeep.backend.local.references import resolve
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import holds, runs, watchers
from tensorkeep.catalog.database import Tx
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.repository import locks


class LocalHolds(Topic):
    def lease(self, hold: str, ref: str, holder: str) -> Checkpoint:
        reference = self._parse(ref)

        def change(tx: Tx) -> Checkpoint:
            checkpoint = resolve(tx, reference)
            holds.drop(tx, [hold])
            holds.add(tx, hold, "lease", checkpoint.id, holder)
            return checkpoint

        return self.repo.database.run(self.repo.gate, change)

    def watch(self, hold: str, run: Target, name: str) -> None:
        def change(tx: Tx) -> None:
            holds.drop(tx, [hold])
            holds.add(tx, hold, "watcher", str(runs.get(tx, run).id), name)

        self.repo.database.run(self.repo.gate, change)

    def claim(self, hold: str, run: Target, name: str) -> tuple[Checkpoint | None, bool]:
        claimed, finished = self.repo.database.run(
            self.repo.gate, lambda tx: watchers.claim(tx, hold, runs.get(tx, run), name)
        )
        if finished:
            self.pruning.after_result(run)
        return claimed, finished

    def renew(self, hold: str) -> bool:
        return locks.renew(self.repo, hold)

    def release(self, hold: str) -> None:
        with self.repo.write() as tx:
            run = watchers.scored_under(tx, hold)
            holds.drop(tx, [hold])
        if run:
            self.pruning.after_result(run)
