import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.settings import this_actor
from tests.faults import disk
from tests.faults.processes import Child
from tests.faults.states import assert_whole, decided, state, steps, train
from tests.support import eventually

LAST = tk.Keep(last=1, optimizer_last=1)


def test_a_pinned_checkpoint_is_neither_removed_nor_slimmed(registry):
    train(registry, "a", range(2))
    assert registry.pin("a@0").pinned
    plan = registry.prune("a", keep=LAST)
    assert (plan.removed, plan.slimmed, plan.kept[0].reasons) == ([], [], ("pinned",))
    with pytest.raises(tk.ConflictError, match="a@0 is protected and was not removed: pinned"):
        registry.remove("a@0")
    registry.unpin("a@0")
    assert decided(registry.prune("a", keep=LAST).removed) == [0]


def test_rm_of_a_registered_checkpoint_is_refused_with_the_version(registry, mirrored):
    (saved,) = train(registry, "a", [0])
    models = mirrored(registry)
    for models.versions, reason in [({saved.id: "as m/1"}, "as m/1"), (None, "did not answer")]:
        with pytest.raises(tk.ConflictError, match=reason):
            registry.remove(saved)
    models.versions = {}
    assert registry.remove(saved).trashed


def test_a_lease_renews_itself_past_its_lifetime(registry, monkeypatch):
    train(registry, "a", range(2))
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "1")
    with registry.lease("a@0"):
        first_ends = time.monotonic() + 1
        eventually(lambda: time.monotonic() > first_ends)
        eventually(lambda: "leased by" in registry.explain("a").kept[0].reasons[-1])
        monkeypatch.delenv("TENSORKEEP_LEASE_SECONDS")
    assert registry.remove("a@0").trashed


def hold(registry, say):
    with registry.lease("a@0"):
        say("leased")
        time.sleep(600)


def test_a_lease_ends_with_its_killed_holder(any_registry):
    train(any_registry, "a", range(2))
    with Child(any_registry, hold) as child:
        child.hear()
        assert any_registry.prune("a", keep=LAST).removed == []
        with pytest.raises(tk.ConflictError, match=rf"leased by .* \(pid {child.pid}\)"):
            any_registry.remove("a@0")
        child.kill()
    assert decided(any_registry.prune("a", keep=LAST).removed) == [0]


def test_undelete_puts_a_checkpoint_back_in_its_place_with_its_optimizer_state(any_registry):
    registry = any_registry
    saved = train(registry, "a", range(3))
    registry.prune("a", keep=tk.Keep(last=3, optimizer_last=1))
    registry.remove("a@0")
    assert steps(registry, "a") == [1, 2]
    assert_whole(registry, registry.get(saved[0]))
    with pytest.raises(tk.ConflictError, match="is in the trash"):
        registry.pin(saved[0])
    assert [registry.undelete("a@0"), registry.undelete("a@1")] == saved[:2]
    registry.gc(empty_trash=True)
    assert disk.assert_all_whole(registry) == saved


def test_what_has_left_the_trash_cannot_be_undeleted(registry):
    train(registry, "a", range(3))
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))
    registry.gc(empty_trash=True)
    for step, message in enumerate(["was removed on", "gone for good", "it is whole"]):
        with pytest.raises(tk.NotFoundError, match=message):
            registry.undelete(f"a@{step}")


def test_the_audit_log_says_when_by_whom_and_why(any_registry):
    registry = any_registry
    train(registry, "a", range(4))
    train(registry, "other", [0], keep=tk.Keep(last=7))
    keep = tk.Keep(last=2, optimizer_last=1)
    for _ in range(2):
        registry.set_policy("a", keep)
        registry.pin("a@0")
    registry.prune("a")
    registry.unpin("a@0")
    registry.remove("a@0")
    registry.undelete("a@0")
    events = registry.audit("a")
    assert [(each.action, each.step, each.reason) for each in events] == [
        ("policy", None, "last=2, optimizer_last=1"),
        ("pin", 0, "by hand"),
        ("remove", 1, "no rule of Keep(last=2, optimizer_last=1) keeps it"),
        ("slim", 2, "older than optimizer_last=1"),
        ("unpin", 0, "by hand"),
        ("remove", 0, "by hand"),
        ("undelete", 0, "by hand"),
    ]
    assert {each.actor for each in events} == {this_actor().name}
    assert all(abs(datetime.now(UTC) - each.time) < timedelta(minutes=5) for each in events)
    assert registry.audit("a", limit=1) == events[-1:]


def test_asking_for_a_pruned_step_tells_when_and_why_it_went(registry):
    train(registry, "a", range(3), keep=tk.Keep(last=1))
    when = f"{registry.audit('a')[-1].time:%Y-%m-%d at %H:%M:%S} UTC"
    with pytest.raises(tk.NotFoundError, match=rf"{when} by .*Keep\(last=1\).* undelete a@1"):
        registry.load("a@1")
    registry.gc(empty_trash=True)
    with pytest.raises(tk.NotFoundError, match=r"Step 0 .* was removed on .*Keep\(last=1\)"):
        registry.load("a@0")


def test_a_step_that_was_saved_twice_is_removed_one_at_a_time(registry):
    with registry.start_run("a") as run:
        older, _ = (run.save(state(step), step=5).result() for step in (1, 2))
    registry.remove("a@5")
    assert registry.get("a@5") == older


def test_a_renewal_under_way_does_not_outlive_its_lease(registry, monkeypatch):
    train(registry, "a", range(2))
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "0.2")
    renew, begun, threads = backend_of(registry).holds.renew, threading.Event(), []

    def late(hold):
        threads.append(threading.current_thread())
        begun.set()
        time.sleep(0.3)
        monkeypatch.delenv("TENSORKEEP_LEASE_SECONDS")
        return renew(hold)

    monkeypatch.setattr(backend_of(registry).holds, "renew", late)
    with registry.lease("a@0"):
        begun.wait()
    threads[0].join()
    assert registry.remove("a@0").trashed
