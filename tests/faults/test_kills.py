"""SIGKILL at each step of each operation, and at random moments."""

import itertools
import random
import time

import pytest

import tensorkeep as tk
from tensorkeep.maintenance import prune as pruning
from tensorkeep.refs import parse_run
from tests.faults import disk
from tests.faults.processes import STRESS, Child, die_at
from tests.faults.states import noise, state, steps, train


def save(registry, say):
    with registry.start_run("a", resume=True) as run:
        say("ready")
        say(run.save(state(4), step=4).result().step)


def before_save(registry):
    train(registry, "a", range(4))
    return {0, 1, 2, 3}, {4}


def routine(registry, say):
    say("ready")
    pruning.routine(registry._vault, parse_run("a"), registry._ask)


def before_routine(registry):
    """One more save than the policy has seen, as if the trainer died just after it."""
    train(registry, "a", range(3), keep=tk.Keep(last=2, optimizer_last=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pruning, "routine", lambda *_: [])
        train(registry, "a", [3])
    return {2, 3}, {1}


def prune(registry, say):
    say("ready")
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))


def before_prune(registry):
    train(registry, "a", range(4))
    registry.pin("a@0")
    return {0, 2, 3}, {1}


def gc(registry, say):
    say("ready")
    registry.gc(empty_trash=True)


def before_gc(registry):
    train(registry, "a", range(4))
    registry.pin("a@0")
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))
    return {0, 2, 3}, set()


def before_repack(registry):
    """The frozen tensor that everyone needs lies in a pack with a larger one that nobody does."""
    with registry.start_run("a") as run:
        run.save({"frozen": noise(0), "dead": noise(9, size=1 << 18)}, step=99)
    train(registry, "a", range(2))
    registry.remove("a@99")
    return {0, 1}, set()


def compact(registry, say):
    say("ready")
    assert registry.compact().tensors


def before_compact(registry):
    train(registry, "a", range(2))
    return {0, 1}, set()


def before_inflate(registry):
    """The base of a delta has gone, so compaction makes the delta raw again."""
    train(registry, "a", range(2))
    registry.compact()
    train(registry, "a", [2])
    registry.remove("a@1")
    registry.gc(empty_trash=True)
    return {0, 2}, set()


def interrupted(registry, say, work, step):
    """The countdown starts when the work says that it is ready."""
    work(registry, lambda message: die_at(step) if message == "ready" else say(message))


def kill_points(registry):
    """Every step under stress. The short round takes a share, another one for each catalog."""
    if STRESS > 1:
        return itertools.count()
    return itertools.count(0, 2) if registry._vault.database.path else itertools.count(1, 6)


def whole_steps(registry):
    return {each.step for each in disk.assert_all_whole(registry)}


OPERATIONS = {
    "save": (before_save, save, 12),
    "routine": (before_routine, routine, 8),
    "prune": (before_prune, prune, 3),
    "gc": (before_gc, gc, 8),
    "repack": (before_repack, gc, 15),
    "compact": (before_compact, compact, 15),
    "inflate": (before_inflate, compact, 15),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_kill_at_each_step_loses_nothing_and_leaves_nothing(
    any_registry, operation, tmp_path, tally
):
    prepare, work, least = OPERATIONS[operation]
    certain, open_ = prepare(any_registry)
    backup = disk.Backup(any_registry, tmp_path / "backup")
    registry = any_registry
    for kills, step in enumerate(kill_points(registry)):
        backup.restore()
        with Child(registry, interrupted, work, step) as child:
            killed = child.wait()
        needed = certain | set(child.heard)
        assert needed <= whole_steps(registry) <= certain | open_
        if kills % 3 == 2:
            # The store alone must do too, with a catalog from before the operation.
            after = disk.Backup(registry, tmp_path / f"after-{step}")
            backup.restore_catalog()
            assert registry.rebuild().problems == []
            registry.gc(empty_trash=True)
            assert needed <= whole_steps(registry) <= certain | open_
            after.restore()
        disk.assert_gc_leaves_no_debris(registry)
        assert needed <= whole_steps(registry)
        if not killed:
            break
    assert step >= least
    tally(kills=kills)


def rebuild(registry, say):
    say("ready")
    registry.rebuild()


@pytest.mark.parametrize("catalog", ["lost", "old"])
def test_a_killed_rebuild_can_be_run_again(any_registry, catalog, tmp_path, tally):
    train(any_registry, "a", range(2))
    old = disk.Backup(any_registry)
    train(any_registry, "a", range(2, 4))
    any_registry.pin("a@1")
    any_registry.remove("a@0")
    any_registry.gc(empty_trash=True)
    backup = disk.Backup(any_registry, tmp_path / "backup")
    for step in itertools.count():
        backup.restore()
        if catalog == "lost":
            disk.lose_catalog(any_registry)
        else:
            old.restore_catalog()
        with Child(any_registry, interrupted, rebuild, step) as child:
            killed = child.wait()
        registry = disk.reopened(any_registry)
        try:
            registry.gc(empty_trash=True)
        except tk.ConflictError:
            assert killed
            assert registry.rebuild().problems == []
        found = disk.assert_all_whole(registry)
        assert [(c.step, c.pinned) for c in found] == [(1, True), (2, False), (3, False)]
        disk.assert_gc_leaves_no_debris(registry)
        if not killed:
            break
    assert step >= 4
    tally(kills=step)


def busy(registry, say, first):
    """Train under a policy, with compaction and collection between the saves."""
    keep = tk.Keep(last=3, optimizer_last=2)
    with registry.start_run("a", keep=keep, resume=True) as run:
        for step in itertools.count(first):
            say(run.save(state(step), step=step).result().step)
            if step % 3 == 0:
                registry.compact()
            if step % 4 == 0:
                registry.gc(empty_trash=True)


def test_kills_at_random_moments_lose_nothing_that_the_policy_keeps(any_registry, tally):
    registry, chance = any_registry, random.Random(1)
    saved, acknowledged = [each.step for each in train(registry, "a", [0])], 0
    for _ in range(kills := 3 * STRESS):
        with Child(registry, busy, saved[-1] + 1) as child:
            # The wait for a save makes the moment independent of the machine's speed.
            for _ in range(chance.randint(1, 2)):
                started = time.monotonic()
                child.hear()
            time.sleep(chance.random() * min(time.monotonic() - started, 0.5))
            child.kill()
        acknowledged += len(child.heard)
        found = steps(registry, "a")
        assert found[-1] - child.heard[-1] in (0, 1)
        saved = list(range(found[-1] + 1))
        assert found[-3:] == saved[-3:]
        assert not any(each.slimmed for each in disk.assert_all_whole(registry)[-2:])
    disk.assert_gc_leaves_no_debris(registry)
    assert registry.verify().ok
    tally(kills=kills, acknowledged_saves=acknowledged)


def test_the_next_pruning_clears_up_after_a_killed_trainer(registry):
    train(registry, "a", range(4))
    before = disk.files(registry, "packs")
    with Child(registry, interrupted, save, 3) as child:
        assert child.wait()
    debris = set(disk.files(registry, "packs")) - set(before)
    assert debris
    train(registry, "a", [5])
    assert not debris & set(disk.files(registry, "packs"))
