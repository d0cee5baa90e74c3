"""`Upkeep`, by way of `maintenance` and the mirror."""

from dataclasses import replace

from tensorkeep import records
from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import runs, schema
from tensorkeep.maintenance import debris
from tensorkeep.maintenance.compact.bases import compact
from tensorkeep.maintenance.gc import gc
from tensorkeep.maintenance.rebuild.recover import rebuild
from tensorkeep.maintenance.schedule import run_pass
from tensorkeep.maintenance.usage import usage
from tensorkeep.maintenance.verify import verify
from tensorkeep.tasks import Progress


class LocalUpkeep(Topic):
    def usage(self) -> list[records.Usage]:
        whole, *parts = self.repo.query(usage)
        return [replace(whole, debris=debris.size(self.repo)), *parts]

    def status(self) -> records.Status:
        header, found = self.repo.query(lambda tx: (schema.header(tx), runs.find(tx, None)))
        off = [str(run.target) for run in found if not run.retention]
        last = records.Pass(**header.last_pass) if header.last_pass else None
        return records.Status(off, last, self.mirror.backlog())

    def sync(self, forget: bool) -> records.SyncReport:
        self.repo.changed(self.mirror.settings.remember)
        return self.mirror.sync(forget=forget)

    def gc(self, empty_trash: bool) -> records.GcReport:
        return gc(self.repo, self.mirror.registered, empty_trash=empty_trash)

    def compact(self) -> records.CompactReport:
        return compact(self.repo, self.mirror.registered)

    def verify(self, progress: Progress | None) -> records.VerifyReport:
        return verify(self.repo, progress=progress)

    def rebuild(self) -> records.RebuildReport:
        return rebuild(self.repo, self.mirror.settings.may_be_mirrored)

    def run_pass(self) -> records.Pass | None:
        return run_pass(self.repo, self.mirror.registered, lambda: self.sync(forget=False))
