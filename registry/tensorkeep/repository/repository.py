"""Transactions on a registry's catalog, and writing their marks to its store."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from typing import Self, TypeVar

from tensorkeep.catalog import marks, schema
from tensorkeep.catalog.database import DisconnectedError, IntegrityError, Tx
from tensorkeep.errors import UnavailableError
from tensorkeep.repository import vouch
from tensorkeep.repository.hosts import OtherHosts
from tensorkeep.repository.identity import heads
from tensorkeep.repository.location import Location
from tensorkeep.settings import Actor
from tensorkeep.store import layout
from tensorkeep.store.base import Store

T = TypeVar("T")
A = TypeVar("A")


class OvertakenError(Exception):
    """What a change did ahead of the gate is no longer what it has to do."""


class _Published:
    """What this process has written to the store. Copies made by `acting_as` share it."""

    def __init__(self) -> None:
        self.marks: frozenset[layout.Mark] = frozenset()
        """Marks that were written to the store. The next change records that in the catalog."""
        self.locks: dict[int, threading.Lock] = {}
        """One lock for each pid, since a forked process may inherit one that is locked."""


class Repository:
    """A registry's catalog and store, and the transactions that keep the two consistent."""

    def __init__(self, url: str, store: str | None = None) -> None:
        """Touches nothing. `url` is an absolute folder or a PostgreSQL URL."""
        self.location = Location(url, store)
        self.database, self.open = self.location.database, self.location.open
        self.on_messages: Callable[[], Callable[[set[int]], None] | None] = lambda: None
        """A weak reference to whoever is told of the runs that a change has left messages for."""
        self.actor: Actor | None = None
        """None for this process."""
        self._published = _Published()
        self._other_hosts = OtherHosts(url) if self.location.folder else None

    def acting_as(self, actor: Actor) -> Self:
        """The same repository, whose changes and holds are that actor's."""
        view = copy(self)
        view.actor = actor
        return view

    @property
    def store(self) -> Store:
        return self.open()

    def read(self) -> AbstractContextManager[Tx]:
        self.open()
        return self.database.read()

    def write(self) -> AbstractContextManager[Tx]:
        """For what changes no claim on stored bytes: metrics, heartbeats, renewals and tokens."""
        return self._as_actor(self.database.write)

    def gate(self) -> AbstractContextManager[Tx]:
        """Take the registry-wide lock without checking the store. For holds, which only protect."""
        return self._as_actor(self.database.gate)

    @contextmanager
    def _as_actor(self, begin: Callable[[], AbstractContextManager[Tx]]) -> Iterator[Tx]:
        self.open()
        with begin() as tx:
            if self.actor:
                tx.actor = self.actor
            if self._other_hosts:
                self._other_hosts.look(tx)
            yield tx

    def query(self, ask: Callable[[Tx], T]) -> T:
        """Call `ask` in a `read` transaction, and again if the database restarts."""
        return self.database.run(self.read, ask)

    def changed(self, change: Callable[[Tx], T]) -> T:
        """Make a `change`, again if the database restarts: it must be safe to repeat."""
        return self.database.run(self.change, change)

    def changed_after(self, ahead: Callable[[Tx], A], change: Callable[[Tx, A | None], T]) -> T:
        """Like `changed`. On PostgreSQL, the transaction calls `ahead` before it takes the gate.

        `ahead` does the bulk: it adds or drops rows, which nobody sees before the commit. Keys and
        foreign keys make whoever else needs those rows wait or fail. If this transaction is the one
        to fail, and always on SQLite, `change` gets None and does everything in the gate.
        """
        if self.database.path is None:
            done: list[A] = []
            with (
                suppress(IntegrityError, DisconnectedError, OvertakenError),
                self.change(lambda tx: done.append(ahead(tx))) as tx,
            ):
                return change(tx, done[0])
        return self.changed(lambda tx: change(tx, None))

    @contextmanager
    def change(self, ahead: Callable[[Tx], None] | None = None) -> Iterator[Tx]:
        """A transaction in the gate, after which the store gets its head and marks.

        Raises ConflictError unless the store vouches for the catalog.
        """
        owner, seen = vouch.owner_and_head(self.location)
        written = self._published.marks
        with self.write() if ahead else self.gate() as tx:
            if ahead:
                schema.header(tx)  # Refuses the tables of another release.
                tx.limit_waits()
                ahead(tx)
                tx.take_gate()
            header = schema.header(tx)
            vouch.check(self.location, header, owner, seen)
            self.location.note_move(tx, header)
            marks.set_written(tx, written)
            # An earlier change may have committed without reaching the store, because its process
            # was killed or disconnected. This one may report it as done, so it must publish it.
            behind = header.generation > seen or marks.any_unwritten(tx)
            yield tx
        self._published.marks -= written
        if tx.advanced or behind:
            self.publish()
        if tx.messaged and (listener := self.on_messages()):
            listener(tx.messaged)

    def catch_up(self) -> None:
        """Before relying on an earlier change, whose process may have died before publishing it."""
        self.changed(lambda tx: None)

    def check_vouched(self) -> None:
        """Raise ConflictError where `change` would, without writing anything."""
        vouch.check_now(self.location)

    def publish(self) -> None:
        """Write the catalog's generation to the store as its head, and the marks that it lacks."""
        with self._published.locks.setdefault(os.getpid(), threading.Lock()):
            while not self._publish():
                pass

    def _publish(self) -> bool:
        """False if it must start again, since a later change has replaced one of the marks."""
        header, owed, manifests = self.query(
            lambda tx: (schema.header(tx), marks.unwritten(tx), marks.owed_manifests(tx))
        )
        # The head first: a backup that knows nothing of these marks must already be refused.
        if header.generation not in (before := heads(self.store)):
            self.store.put(layout.head(header.generation), b"")
        for mark in owed:
            try:
                if mark not in self._published.marks:
                    self.put_mark(self.store, mark, manifests.pop(mark.checkpoint, None))
            except UnavailableError:
                # `gc` deletes the unfinished file of a record that is out of date.
                if mark in self.query(marks.unwritten):
                    raise
                return False
        self._published.marks = frozenset(owed)
        for generation in before:
            if generation < header.generation:
                self.store.delete(layout.head(generation))
        return True

    @staticmethod
    def put_mark(store: Store, mark: layout.Mark, owed: bytes | None) -> None:
        """`owed` is a run's record, or the manifest that must be stored before the mark."""
        is_record = mark.event == marks.RUN
        if owed:
            name = mark.name if is_record else layout.manifest(mark.checkpoint)
            try:
                store.put(name, owed)
            except UnavailableError:
                # Once another process has written it, `gc` deletes this one's unfinished file.
                if store.size(name) != len(owed):
                    raise
        if not is_record:
            store.put(mark.name, b"")

    def forget(self) -> None:
        """Look at the catalog afresh from here on."""
        self.location.forget()
        self._published.marks = frozenset()
