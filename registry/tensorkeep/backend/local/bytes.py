"""`Bytes`, in the store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from tensorkeep.backend.interface import RunHandle
from tensorkeep.backend.local.topic import Topic
from tensorkeep.errors import CorruptError
from tensorkeep.records import Checkpoint
from tensorkeep.repository import commits
from tensorkeep.repository.blob_reader import committed_manifest, read_blobs
from tensorkeep.repository.job import Job, open_job
from tensorkeep.store.cache import Cache
from tensorkeep.store.draft import Content, Draft, Written
from tensorkeep.store.manifest import Label, Manifest
from tensorkeep.store.packs import Wanted


def _destination(run: RunHandle) -> commits.Destination:
    return commits.Destination(run.id, run.token, by_step=not run.token)


class LocalBytes(Topic):
    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.repo.store.url)

    def reads_survive_removal(self) -> bool:
        return self.repo.store.keeps_open_files

    def reads_are_downloads(self) -> bool:
        return self.repo.store.remote

    def manifest(self, checkpoint: Checkpoint) -> Manifest:
        try:
            return committed_manifest(self.repo, checkpoint.id)
        except CorruptError:
            # A catalog from an old backup names files that have rightly gone since.
            self.repo.check_vouched()
            raise

    def read(self, checkpoint: Checkpoint, wanted: Sequence[Wanted]) -> None:
        if not self.repo.store.remote:
            read_blobs(self.repo, wanted)
        elif missing := self._cache.fill(wanted):
            read_blobs(self.repo, missing, self._cache.keep)

    def save(self, run: RunHandle, draft: Draft, label: Label, created: float | None) -> Checkpoint:
        checkpoint = commits.save(self.repo, draft, label, _destination(run), created)
        self._prune_after(run)
        return checkpoint

    @contextmanager
    def write_share(self, project: str, contents: Sequence[Content]) -> Iterator[Written]:
        with open_job(self.repo, "save") as job:
            written = commits.write_blobs(job, contents)
            job.may_have_committed = True
            yield written

    def commit(self, run: RunHandle, manifest: Manifest, shares: Sequence[Written]) -> Checkpoint:
        job = Job(self.repo, manifest.id)
        checkpoint = commits.commit(job, manifest, shares, _destination(run))
        self._prune_after(run)
        return checkpoint

    def _prune_after(self, run: RunHandle) -> None:
        if run.token:
            self.pruning.after_save(run.id, run.token)
