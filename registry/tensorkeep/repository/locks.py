"""Registry-wide locks, and the renewal that they share with jobs and leases."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tensorkeep.catalog import holds
from tensorkeep.periodic import held
from tensorkeep.repository.repository import Repository
from tensorkeep.store.layout import new_id


def renew(repo: Repository, hold_id: str) -> bool:
    with repo.write() as tx:
        return holds.renew(tx, hold_id)


def release(repo: Repository, hold_id: str) -> None:
    with repo.write() as tx:
        holds.drop(tx, [hold_id])


@contextmanager
def locked(repo: Repository, name: str) -> Iterator[str | None]:
    """Try the lock of that name. Yields its hold's id, or None if it is taken."""
    hold_id = new_id()
    with repo.gate() as tx:
        won = holds.lock(tx, hold_id, name)
    if not won:
        yield None
        return
    with held(partial(renew, repo, hold_id), partial(release, repo, hold_id)):
        yield hold_id
