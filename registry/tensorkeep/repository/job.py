"""A job: the right to add files to the store, until it commits or is closed."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tensorkeep.catalog import holds, jobs
from tensorkeep.catalog.database import DisconnectedError, Tx
from tensorkeep.errors import TensorkeepError, UnavailableError
from tensorkeep.periodic import PeriodicTask
from tensorkeep.repository.locks import renew
from tensorkeep.repository.repository import Repository
from tensorkeep.settings import lifetime
from tensorkeep.store import layout
from tensorkeep.store.draft import JobExpiredError
from tensorkeep.store.packs import PackWriter

T = TypeVar("T")
A = TypeVar("A")
log = logging.getLogger("tensorkeep")


class Job:
    def __init__(self, repo: Repository, job_id: str) -> None:
        self.repo, self.id = repo, job_id
        self.may_have_committed = False
        self.expired = False
        """Whether `withdraw` found that someone else had closed it."""
        self._numbers = itertools.count()
        self._packs: list[PackWriter] = []

    def new_pack(self) -> PackWriter:
        pack = PackWriter(self.repo.store, layout.pack(self.id, next(self._numbers)))
        self._packs.append(pack)
        return pack

    def commit(self, change: Callable[[Tx], T]) -> T:
        """Run the transaction that completes this job. It must be safe to repeat."""
        self.may_have_committed = True
        return self.repo.changed(change)

    def commit_after(self, ahead: Callable[[Tx], A], change: Callable[[Tx, A | None], T]) -> T:
        """Like `commit`, by `Repository.changed_after`."""
        self.may_have_committed = True
        return self.repo.changed_after(ahead, change)

    def withdraw(self) -> None:
        """Close the job and take back its files, unless the catalog says that it committed."""
        for pack in self._packs:
            pack.abort()
        try:
            debris = self._abandon()
        except UnavailableError as error:
            # On a full disk the catalog cannot be written until these files are gone.
            if self.may_have_committed and not self._still_open(error):
                raise
            self._delete_files()
            self._abandon()
        else:
            if debris:
                self._delete_files()

    def _still_open(self, error: UnavailableError) -> bool:
        """Whether the job surely did not commit. A commit sent to a lost server may yet count."""
        if isinstance(error, DisconnectedError):
            return False
        return self.repo.query(lambda tx: holds.exists(tx, self.id))

    def _abandon(self) -> bool:
        with self.repo.database.gate() as tx:
            self.expired = jobs.is_dead(tx, self.id)
            return jobs.abandon(tx, self.id)

    def _delete_files(self) -> None:
        for name in (*(pack.name for pack in self._packs), layout.manifest(self.id)):
            self.repo.store.delete(name)


@contextmanager
def open_job(repo: Repository, purpose: str, project: str | None = None) -> Iterator[Job]:
    """The block must commit the job. If it raises, the job is withdrawn."""
    job = Job(repo, layout.new_id())
    repo.changed(lambda tx: jobs.start(tx, job.id, purpose, project))
    try:
        with PeriodicTask(lambda: renew(repo, job.id), lifetime() / 4):
            yield job
    except BaseException as failure:
        try:
            job.withdraw()
        except TensorkeepError as error:
            log.warning("A failed %s left files for `tensorkeep gc`: %s", purpose, error)
        if job.expired and type(failure) is UnavailableError:
            # `gc` deleted the file that this job was writing, so the error is not the disk's.
            raise JobExpiredError from failure
        raise
