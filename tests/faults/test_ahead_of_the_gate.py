"""On PostgreSQL, what others may do while a transaction has done its bulk and lacks the gate."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tensorkeep as tk
from tensorkeep.catalog.database import Tx
from tests.faults import disk
from tests.faults.states import train
from tests.faults.test_protocol import once_before
from tests.support import eventually


@pytest.fixture
def registry(postgres_url, tmp_path):
    return tk.Registry(postgres_url, store=tmp_path / "registry" / "store", mlflow=False)


@pytest.fixture
def meanwhile(postgres, monkeypatch):
    """Holds the next such transaction back until `action` has ended, or waits for its rows."""

    @contextmanager
    def held_back(action):
        def start():
            done.append(pool.submit(action))
            waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
            eventually(lambda: done[0].done() or sql.execute(waiting).fetchone())
            found["waited"] = not done[0].done()

        done, found = [], {}
        with ThreadPoolExecutor() as pool, postgres.connect() as sql:
            once_before(monkeypatch, Tx, "take_gate", start)
            yield found
            found["result"] = done[0].result()

    return held_back


@pytest.mark.parametrize(("step", "waits"), [(1, True), (2, False)])
def test_a_save_waits_only_for_one_that_adds_the_same_tensors(registry, meanwhile, step, waits):
    saved = train(registry, "a", [0])
    with meanwhile(lambda: train(registry, "b", [step])) as found:
        saved += train(registry, "a", [1])
    assert found["waited"] == waits
    assert disk.assert_all_whole(registry) == saved + found["result"]


def test_a_rename_and_a_commit_that_wait_for_each_other_both_end(registry, meanwhile):
    with meanwhile(lambda: registry.rename("a", "b")):
        (saved,) = train(registry, "a", [0])
    assert [(each.id, each.run) for each in disk.assert_all_whole(registry)] == [(saved.id, "b")]
    disk.assert_gc_leaves_no_debris(registry)


def test_what_is_undeleted_while_it_is_being_freed_stays_whole(registry, meanwhile):
    saved = train(registry, "a", [0, 1])
    for each in saved:
        registry.remove(each)
    with meanwhile(lambda: registry.undelete("a@1")) as found:
        registry.gc(empty_trash=True)
    assert not found["waited"]
    assert (registry.trash(), disk.assert_all_whole(registry)) == ([], saved[1:])
    disk.assert_gc_leaves_no_debris(registry)


def test_a_save_that_reuses_what_is_being_freed_is_whole(registry, meanwhile):
    registry.remove(train(registry, "a", [0])[0])
    with meanwhile(lambda: train(registry, "b", [0])) as found:
        registry.gc(empty_trash=True)
    assert found["waited"]
    assert (registry.trash(), disk.assert_all_whole(registry)) == ([], found["result"])
    disk.assert_gc_leaves_no_debris(registry)


def test_a_save_that_is_frozen_with_its_rows_blocks_nobody_for_long(registry, monkeypatch):
    def frozen(tx):
        monkeypatch.setattr(Tx, "take_gate", take_gate)
        # As in the middle of a batch, where the server does not count a client as idle.
        tx.connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "1")
        others.extend(pool.submit(train, registry, "b", [1]).result(60))
        take_gate(tx)

    take_gate, others = Tx.take_gate, []
    monkeypatch.setattr(Tx, "take_gate", frozen)
    with ThreadPoolExecutor() as pool:
        saved = train(registry, "a", [1])
    assert {each.id for each in disk.assert_all_whole(registry)} == {saved[0].id, others[0].id}
