"""Folding tombstones into lists, so that the store does not keep a file for each for ever."""

from collections.abc import Collection

from tensorkeep.catalog import marks
from tensorkeep.repository.locks import locked
from tensorkeep.repository.repository import Repository
from tensorkeep.store import layout, tombstones

ROUTINE = 64
"""How many the pruning after a save lets gather."""


def fold(repo: Repository, loose: Collection[layout.Mark]) -> None:
    """Also deletes the unfinished list of a process that was killed here."""
    with locked(repo, "tombstones") as lock:
        if lock is None:
            return
        repo.check_vouched()
        for name, _ in list(repo.store.list(layout.TOMBSTONES)):
            if tombstones.is_unfinished(name):
                repo.store.delete(name)
        if loose:
            tombstones.add(repo.store, (mark.checkpoint for mark in loose))
        for mark in loose:
            repo.store.delete(mark.name)
        repo.changed(lambda tx: marks.note_folded(tx, (mark.checkpoint for mark in loose)))
