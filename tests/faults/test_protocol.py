"""The rules that no kill can show: the order of writes, and single interleavings."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from sqlalchemy.exc import IntegrityError

import tensorkeep as tk
from tensorkeep.catalog import blobs, holds, jobs, marks, tables
from tensorkeep.catalog.database import Database, DisconnectedError
from tensorkeep.maintenance.rebuild import recover
from tensorkeep.repository import blob_reader, commits
from tensorkeep.repository.job import Job, open_job
from tensorkeep.store.folder import FolderStore
from tests.faults import disk
from tests.faults.processes import Child
from tests.faults.states import assert_whole, state, steps, train
from tests.support import repo_of


def once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def call(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


def read_then_add_one(registry, say):
    repo_of(registry).open()
    for _ in range(25):
        with repo_of(registry).database.gate() as tx:
            holds.add(tx, str(len(holds.find(tx, "lock"))), "lock", "count")


def test_the_gate_admits_one_transaction_at_a_time(any_registry):
    repo_of(any_registry).open(create=True)
    with Child(any_registry, read_then_add_one) as a, Child(any_registry, read_then_add_one) as b:
        a.wait()
        b.wait()
    assert len(repo_of(any_registry).query(lambda tx: holds.find(tx, "lock"))) == 50


def test_the_store_is_never_touched_inside_the_gate(registry, monkeypatch):
    local, touched, gate = threading.local(), [], Database.gate

    @contextmanager
    def watched(self):
        with gate(self) as tx:
            local.inside = True
            yield tx
            local.inside = False

    def noted(method):
        def call(*arguments):
            touched.append(getattr(local, "inside", False))
            return method(*arguments)

        return call

    monkeypatch.setattr(Database, "gate", watched)
    for name in ("create", "put", "open", "get", "size", "list", "delete"):
        monkeypatch.setattr(FolderStore, name, noted(getattr(FolderStore, name)))
    train(registry, "a", range(4), keep=tk.Keep(last=2))
    for work in (registry.compact, registry.verify, registry.rebuild):
        work()
    registry.gc(empty_trash=True)
    assert set(touched) == {False}


@pytest.mark.parametrize("table", [tables.packs, tables.blobs], ids=["pack", "blob"])
def test_the_database_refuses_to_drop_what_is_referred_to(any_registry, table):
    train(any_registry, "a", [0])
    with pytest.raises(IntegrityError), repo_of(any_registry).database.gate() as tx:
        tx.execute(table.delete())


def test_files_are_synced_before_the_commit_and_marked_after_it(registry, monkeypatch):
    train(registry, "a", [0])
    events, fsync, replace = [], os.fsync, os.replace

    def inode(path):
        return Path(path).stat().st_ino

    monkeypatch.setattr(os, "fsync", lambda d: (fsync(d), events.append(os.fstat(d).st_ino)))
    monkeypatch.setattr(os, "replace", lambda a, b: (replace(a, b), events.append(Path(b))))
    once_before(monkeypatch, jobs, "complete", lambda: events.append("commit"))
    before = disk.files(registry)
    with registry.start_run("a", resume=True) as run:
        run.save(state(1), step=1).result()
        seen = list(events)
    commit = seen.index("commit")
    *data, marker = sorted(
        (
            path
            for path in disk.files(registry)
            if path not in before and path.parent.name != "heads"
        ),
        key=lambda path: "saved" in path.name,
    )
    assert len(data) == 3
    for path in data:
        renamed = seen.index(path)
        assert inode(path) in seen[:renamed]
        assert inode(path.parent) in seen[renamed:commit]
    assert inode(marker.parent) in seen[commit:]


def test_bytes_that_change_after_they_are_hashed_are_not_stored(registry, monkeypatch):
    changing = state(0)
    with registry.start_run("a") as run:
        once_before(monkeypatch, Job, "new_pack", changing["model"]["head"].zero_)
        with pytest.raises(tk.ConflictError, match="changed while it was being saved"):
            run.save(changing["model"], step=0, background=False)
    assert disk.files(registry, "packs") == registry.checkpoints("a") == []


@pytest.mark.parametrize("moment", ["before the pin", "before the commit"])
def test_a_save_keeps_what_it_reuses_from_a_collector(any_registry, monkeypatch, moment):
    registry = any_registry
    train(registry, "a", [0])
    registry.remove("a@0")
    point = (commits.JobOutlet, "pin") if moment == "before the pin" else (commits, "commit")
    once_before(monkeypatch, *point, lambda: registry.gc(empty_trash=True))
    saved = train(registry, "b", [0])
    assert (registry.trash(), disk.assert_all_whole(registry)) == ([], saved)
    disk.assert_gc_leaves_no_debris(registry)


def lose_the_answer(monkeypatch, owner, name, meanwhile=lambda: None):
    """The first transaction that calls this commits, but its caller hears of a lost connection."""
    transaction, armed = Database._transaction, []
    once_before(monkeypatch, owner, name, lambda: armed.append(threading.get_ident()))

    @contextmanager
    def lossy(self, mode):
        with transaction(self, mode) as tx:
            yield tx
        if threading.get_ident() in armed:
            armed.clear()
            meanwhile()
            raise DisconnectedError("gone")

    monkeypatch.setattr(Database, "_transaction", lossy)


def test_a_commit_whose_outcome_is_unknown_counts_once(any_registry, monkeypatch):
    lose_the_answer(monkeypatch, jobs, "complete")
    saved = train(any_registry, "a", [0])
    assert disk.assert_all_whole(any_registry) == saved
    disk.assert_gc_leaves_no_debris(any_registry)


def test_a_pin_whose_outcome_was_unknown_reaches_the_store(registry, monkeypatch):
    train(registry, "a", [0])
    lose_the_answer(monkeypatch, marks, "add")
    registry.pin("a")
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    assert registry.get("a").pinned


def test_a_job_that_expired_while_its_start_was_in_doubt_stays_closed(registry, monkeypatch):
    def outage():
        with repo_of(registry).database.gate() as tx:
            jobs.abandon(tx, holds.find(tx, "job")[0].id)

    lose_the_answer(monkeypatch, holds, "add", outage)
    saved = train(registry, "a", [0])
    registry.gc()
    assert disk.assert_all_whole(registry) == saved


def test_a_backup_cannot_commit_a_job_whose_files_were_swept(registry, monkeypatch):
    train(registry, "a", [0])
    with pytest.raises(tk.ConflictError, match="older"), open_job(repo_of(registry), "save") as job:
        backup = disk.Backup(registry)
        monkeypatch.setattr("tensorkeep.catalog.liveness.has_exited", lambda _: True)
        assert registry.gc().dead_jobs == 1
        backup.restore_catalog()
        job.commit(lambda tx: jobs.complete(tx, job.id))


def test_a_backup_is_refused_as_soon_as_the_store_has_any_later_mark(registry, monkeypatch):
    train(registry, "a", range(2))
    registry.remove("a@0")
    backup, put = disk.Backup(registry), FolderStore.put

    def then_stop(self, name, data):
        put(self, name, data)
        if name.endswith(".freed"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FolderStore, "put", then_stop)
        registry.gc(empty_trash=True)
    backup.restore_catalog()
    with pytest.raises(tk.ConflictError, match="is older than"):
        registry.undelete("a@0")


@pytest.mark.parametrize("move", ["repack", "compact"])
def test_a_reader_looks_a_blob_up_again_when_it_has_moved(registry, monkeypatch, move):
    saved = train(registry, "a", range(3))
    before = disk.blobs_of(registry, saved[1])
    registry.remove(saved[0])
    action = registry.compact if move == "compact" else lambda: registry.gc(empty_trash=True)
    once_before(monkeypatch, blob_reader, "read_located", action)
    assert_whole(registry, saved[1])
    assert disk.blobs_of(registry, saved[1]) != before
    assert repo_of(registry).query(blobs.damaged) == set()


def test_a_read_of_the_latest_starts_again_if_that_is_freed_under_it(registry, monkeypatch):
    train(registry, "a", [0], keep=tk.Keep(last=1))
    once_before(monkeypatch, blob_reader, "read_located", lambda: train(registry, "a", [1, 2]))
    assert registry.load("a@latest")["step"] == 2


def test_nothing_commits_during_a_rebuild(any_registry, monkeypatch):
    registry = any_registry
    train(registry, "a", [0])

    def write():
        with pytest.raises(tk.ConflictError, match="read-only"):
            disk.reopened(registry).remove("a@0")

    once_before(monkeypatch, recover, "scan", write)
    with pytest.raises(jobs.JobExpiredError), open_job(repo_of(registry), "save") as job:
        job.new_pack().finish()
        registry.rebuild()
        job.commit(lambda tx: jobs.complete(tx, job.id))
    assert steps(registry, "a") == [0]
    disk.assert_gc_leaves_no_debris(registry)
