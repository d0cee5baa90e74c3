"""The files of jobs that died before they committed."""

from collections.abc import Collection, Iterable

from tensorkeep.catalog import holds, jobs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import UnavailableError
from tensorkeep.repository.repository import Repository
from tensorkeep.store import layout


def delete(repo: Repository, names: Iterable[str]) -> int:
    """Delete these files from the store. Returns the bytes freed."""
    freed = 0
    for name in names:
        freed += repo.store.size(name) or 0
        repo.store.delete(name)
    return freed


def files_of(repo: Repository, owners: Collection[str]) -> dict[str, int]:
    """The sizes of the files of these jobs, by name."""
    folders = {folder for job in owners for folder in layout.folders_of(job)}
    listed = (each for folder in sorted(folders) for each in repo.store.list(folder))
    return {name: size for name, size in listed if layout.job_of(name) in owners}


def size(repo: Repository) -> int:
    """The bytes in the files of stalled and dead jobs."""
    owners = repo.query(lambda tx: {*jobs.stalled(tx), *jobs.dead(tx)})
    return sum(files_of(repo, owners).values())


def close_the_dead(repo: Repository) -> tuple[set[str], int]:
    """Drop the holds that have expired. Returns the jobs among them, and the bytes freed."""

    def change(tx: Tx) -> set[str]:
        for kind in ("lease", "watcher", "claim", "lock"):
            holds.drop_dead(tx, kind)
        return set(jobs.expire(tx))

    try:
        return repo.changed(change), 0
    except UnavailableError:
        # A killed job may have filled the disk. Its unfinished files can go while it is still
        # open, because no job commits without finishing them.
        repo.check_vouched()
        files = files_of(repo, set(repo.query(jobs.stalled)))
        if not (unfinished := [name for name in files if name.endswith(".partial")]):
            raise
        freed = delete(repo, unfinished)
        return repo.changed(change), freed


def clear(repo: Repository) -> None:
    """Close the jobs that have died, and delete their files. With none, this is one query."""
    if repo.query(jobs.stalled):
        delete(repo, files_of(repo, close_the_dead(repo)[0]))
