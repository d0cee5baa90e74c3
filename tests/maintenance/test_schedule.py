import time
from datetime import UTC, datetime, timedelta

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import holds, policies
from tensorkeep.maintenance import schedule, timetable
from tensorkeep.refs import parse_run
from tests.faults import disk
from tests.faults.processes import Child, freeze
from tests.faults.states import steps, train
from tests.support import eventually, repo_of

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def one_pass(registry, sync=lambda: None):
    return schedule.run_pass(repo_of(registry), backend_of(registry).mirror.registered, sync)


def test_a_pass_syncs_prunes_collects_compacts_and_verifies(registry, wait):
    train(registry, "a", range(7))
    registry.remove("a@0")
    registry.set_policy("a", tk.Keep(last=5, optimizer_last=4))
    wait(25)
    synced, before = [], disk.stored(registry, "")
    done = one_pass(registry, lambda: synced.append(True))
    assert (synced, done.removed, done.slimmed, done.failures) == ([True], 1, 1, [])
    assert done.bytes_freed == before - disk.stored(registry, "")
    assert [each.checkpoint.step for each in registry.trash()] == [1, 2]
    assert disk.blobs_of(registry, registry.get("a@2"))["head"].base
    assert 0 < done.bytes_verified < disk.stored(registry) / 2
    assert registry.status().last_pass == done


def test_failures_are_listed_and_the_pass_goes_on(any_registry):
    registry = any_registry
    for name in ("a", "bad", "c"):
        train(registry, name, range(2))
    registry.set_policy("default/", tk.Keep(last=1))
    with repo_of(registry).change() as tx:
        policies.put(tx, parse_run("bad"), {"hourly": 3})
    for path in disk.files(registry, "packs"):
        disk.flip(path, 0)

    done = one_pass(registry, lambda: 1 / 0)
    assert [steps(registry, name) for name in ("a", "bad", "c")] == [[1], [0, 1], [1]]
    assert done.failures[0].startswith("sync: ZeroDivisionError")
    assert done.failures[1].startswith("default/bad: A policy has no rule `hourly`")
    assert {"is damaged" in each for each in done.failures[2:]} == {True}


def stuck_in_a_pass(registry, say):
    def sync():
        say("working")
        time.sleep(600)

    one_pass(registry, sync)


def test_two_schedulers_never_work_at_once_and_a_killed_one_does_not_block(any_registry):
    train(any_registry, "a", [0])
    with Child(any_registry, stuck_in_a_pass) as child:
        child.hear()
        assert one_pass(any_registry) is None
        child.kill()
    assert one_pass(any_registry).failures == []


def frozen_in_a_pass(registry, say):
    with pytest.raises(tk.ConflictError, match="another scheduler took over"):
        one_pass(registry, lambda: freeze(say))


def test_a_scheduler_that_was_frozen_and_replaced_stops(registry, monkeypatch):
    train(registry, "a", range(2))
    with monkeypatch.context() as patch:
        patch.setenv("TENSORKEEP_LEASE_SECONDS", "0.3")
        child = Child(registry, frozen_in_a_pass)
    with child:
        child.hear()
        eventually(lambda: not repo_of(registry).query(lambda tx: holds.live(tx, "lock")))
        assert one_pass(registry).failures == []
        registry.set_policy("a", tk.Keep(last=1))
        child.thaw()
        child.wait()
    assert steps(registry, "a") == [0, 1]


@pytest.mark.parametrize(
    ("timetable", "last", "hours"),
    [
        (timetable.every("1h"), None, 0),
        (timetable.every("1h"), NOON - timedelta(minutes=15), 0.75),
        (timetable.every("1h"), NOON - timedelta(days=1), 0),
        (timetable.by_cron("0 3 * * *"), None, 15),
        (timetable.by_cron("0 12 * * *"), NOON, 24),
    ],
)
def test_the_next_pass_is_due(timetable, last, hours):
    assert timetable(last, NOON) == NOON + timedelta(hours=hours)


@pytest.mark.parametrize("text", ["0 3 * *", "61 * * * *", "0 0 30 2 *", "nightly"])
def test_a_cron_schedule_that_never_comes_due_is_refused(text):
    with pytest.raises(tk.InvalidInputError, match="is not a cron schedule"):
        timetable.by_cron(text)
