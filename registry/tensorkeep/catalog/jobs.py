"""Jobs: each owns the files named after it, and pins the blobs that it means to reuse."""

from collections.abc import Collection

import sqlalchemy as sa

from tensorkeep.catalog import holds, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import dead_jobs, job_pins
from tensorkeep.store.draft import JobExpiredError

_REMEMBERED_SECONDS = 90 * 24 * 3600


def start(tx: Tx, job: str, purpose: str, project: str | None = None) -> None:
    """`project` is given for the job of a server's client, which must name it to use the job."""
    # Repeated after a lost connection, this must not reopen a job that has expired meanwhile.
    if is_dead(tx, job):
        raise JobExpiredError
    holds.add(tx, job, "job", purpose, project)


def pin(tx: Tx, job: str, blob_ids: Collection[str]) -> None:
    if not holds.exists(tx, job):
        raise JobExpiredError
    rows = [{"job_id": job, "blob_id": blob_id} for blob_id in blob_ids]
    tx.bulk(tx.upsert(job_pins).on_conflict_do_nothing(), rows)


def of_project(tx: Tx, project: str, ids: Collection[str]) -> set[str]:
    """Those of the jobs that are open, and that a server has opened for that project."""
    c = tables.holds.c
    theirs = sa.select(c.id).where(c.kind == "job", c.note == project)
    return {job for (job,) in tx.among(theirs, c.id, ids)}


def pinned(tx: Tx, ids: Collection[str]) -> set[str]:
    return {blob for (blob,) in tx.among(sa.select(job_pins.c.blob_id), job_pins.c.job_id, ids)}


def _end(tx: Tx, job: str) -> bool:
    """Drop the job's pins and its hold. Returns whether it was still open."""
    tx.execute(job_pins.delete().where(job_pins.c.job_id == job))
    return holds.drop(tx, [job]) > 0


def complete(tx: Tx, job: str) -> None:
    if not _end(tx, job):
        raise JobExpiredError


def abandon(tx: Tx, job: str) -> bool:
    """Close a job for good. True if its files are debris, and False if it had committed."""
    if _end(tx, job):
        tx.execute(dead_jobs.insert().values(id=job, closed=tx.now))
    return is_dead(tx, job)


def is_dead(tx: Tx, job: str) -> bool:
    return tx.first(sa.select(dead_jobs.c.id).where(dead_jobs.c.id == job)) is not None


def stalled(tx: Tx) -> list[str]:
    """The open jobs whose holders have stopped renewing them."""
    return [job.id for job in holds.find(tx, "job") if not job.live]


def expire(tx: Tx) -> list[str]:
    """Close the stalled jobs for good, and return their ids."""
    closed = [job for job in stalled(tx) if abandon(tx, job)]
    if closed:
        # Their files are about to go, so no copy of this catalog may still let them commit.
        tx.advance()
    return closed


def bury(tx: Tx, ids: Collection[str]) -> None:
    """Record jobs that only the store knows of as dead."""
    rows = [{"id": job, "closed": tx.now} for job in ids]
    tx.many(tx.upsert(dead_jobs).on_conflict_do_nothing(), rows)


def dead(tx: Tx) -> set[str]:
    """The jobs that were closed without a commit."""
    return set(tx.scalars(sa.select(dead_jobs.c.id)))


def forget_old(tx: Tx) -> None:
    tx.execute(dead_jobs.delete().where(dead_jobs.c.closed < tx.now - _REMEMBERED_SECONDS))
