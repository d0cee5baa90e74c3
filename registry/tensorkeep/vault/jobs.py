"""A job: the right to add files to the store, until it commits or is closed."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tensorkeep.catalog import holds, jobs
from tensorkeep.catalog.database import DisconnectedError, Tx
from tensorkeep.errors import TensorkeepError, UnavailableError
from tensorkeep.store import layout
from tensorkeep.store.packs import PackWriter
from tensorkeep.vault.holding import renewed
from tensorkeep.vault.vault import Vault

T = TypeVar("T")
log = logging.getLogger("tensorkeep")


class Job:
    def __init__(self, vault: Vault) -> None:
        self.vault = vault
        self.id = layout.new_id()
        self.may_have_committed = False
        self.expired = False
        """Whether `withdraw` found that someone else had closed it."""
        self._numbers = itertools.count()
        self._packs: list[PackWriter] = []

    def new_pack(self) -> PackWriter:
        pack = PackWriter(self.vault.store, layout.pack(self.id, next(self._numbers)))
        self._packs.append(pack)
        return pack

    def commit(self, change: Callable[[Tx], T]) -> T:
        """Run the transaction that completes this job. It must be safe to repeat."""
        self.may_have_committed = True
        return self.vault.changed(change)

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
        """A commit that was sent to a server which went away may yet take effect."""
        if isinstance(error, DisconnectedError):
            return False
        return self.vault.query(lambda tx: holds.exists(tx, self.id))

    def _abandon(self) -> bool:
        with self.vault.database.gate() as tx:
            self.expired = jobs.is_dead(tx, self.id)
            return jobs.abandon(tx, self.id)

    def _delete_files(self) -> None:
        for name in (*(pack.name for pack in self._packs), layout.manifest(self.id)):
            self.vault.store.delete(name)


@contextmanager
def open_job(vault: Vault, purpose: str) -> Iterator[Job]:
    """The block must commit the job. If it raises, the job is withdrawn."""
    job = Job(vault)
    vault.changed(lambda tx: jobs.start(tx, job.id, purpose))
    try:
        with renewed(vault, job.id):
            yield job
    except BaseException as failure:
        try:
            job.withdraw()
        except TensorkeepError as error:
            log.warning("A failed %s left files for `tensorkeep gc`: %s", purpose, error)
        if job.expired and type(failure) is UnavailableError:
            # A collector took the file that it was writing: the disk is not to blame.
            raise jobs.JobExpiredError from failure
        raise
