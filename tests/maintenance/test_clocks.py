"""Clocks that are ahead or behind. `wait` moves this process's, and with it a SQLite catalog's."""

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.evaluate.watcher import watching
from tensorkeep.refs import Target
from tests.faults.states import steps, train
from tests.support import repo_of

MONTH = 30 * 24


def test_one_save_under_a_clock_ahead_costs_no_checkpoint(any_registry, wait, caplog):
    keep = tk.Keep(within="2d")
    train(any_registry, "a", [1, 2, 3], keep=keep)
    wait(MONTH)
    train(any_registry, "a", [4])
    wait(-MONTH)
    train(any_registry, "a", [5, 6, 7])
    any_registry.gc()

    # To SQLite the month had really passed. PostgreSQL has a clock of its own.
    trashed = [each.checkpoint.step for each in any_registry.trash()]
    assert trashed == ([1, 2, 3] if repo_of(any_registry).location.folder else [])
    assert ("`tensorkeep undelete`" in caplog.text) == bool(trashed)
    for step in trashed:
        any_registry.undelete(f"a@{step}")
    plan = any_registry.prune()
    assert steps(any_registry, "a") == [1, 2, 3, 4, 5, 6, 7]
    assert plan.kept[3].reasons == ("dated in the future, so its age is unknown",)
    assert "A clock is wrong" in plan.warnings[0]


def test_within_still_bounds_the_disk_after_a_date_in_the_future(registry, wait):
    wait(100 * MONTH)
    train(registry, "a", [0], keep=tk.Keep(within="90m"))
    wait(-100 * MONTH)
    for step in range(1, 6):
        train(registry, "a", [step])
        wait(1)
    assert (steps(registry, "a"), len(registry.trash())) == ([0, 4, 5], 1)


def test_a_save_under_a_clock_behind_is_neither_old_nor_the_start_of_idleness(any_registry, wait):
    train(any_registry, "a", [1], keep=tk.Keep(within="2d", idle="7d"))
    wait(-MONTH)
    train(any_registry, "a", [2])
    wait(MONTH)
    assert any_registry.prune().removed == []
    train(any_registry, "a", [3])
    assert steps(any_registry, "a") == [1, 2, 3]


def test_what_was_removed_under_a_clock_behind_gets_its_day_in_the_trash(registry, wait):
    train(registry, "old", [1, 2])
    wait(2 * MONTH)
    train(registry, "new", [1])
    wait(-MONTH)
    registry.remove("old@1")
    wait(MONTH)
    assert registry.gc().emptied == 0
    wait(24.1)
    assert registry.gc().emptied == 1


@pytest.mark.parametrize("holder", ["lease", "watcher"])
def test_a_clock_that_jumps_ahead_ends_no_hold_and_no_run(registry, wait, holder):
    train(registry, "a", [1, 2])
    watcher = watching(backend_of(registry), Target("default", "a"), "eval")
    with registry.start_run("b"), registry.lease("a@1") if holder == "lease" else watcher:
        wait(MONTH)
        registry.gc()
        assert registry.prune("a", keep=tk.Keep(last=1)).removed == []
        assert registry.run("b").status == "running"


def test_on_postgresql_the_clock_of_a_pruning_process_counts_for_nothing(
    postgres_url, tmp_path, wait
):
    registry = tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)
    train(registry, "a", [1, 2, 3], keep=tk.Keep(within="2d", idle="7d"))
    registry.remove("a@1")
    wait(MONTH)
    assert (registry.prune().removed, registry.gc().emptied) == ([], 0)
