"""Kills at each step of each operation, and at random moments: of a trainer, or of its server."""

import itertools
import random
import signal
import time

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import runs
from tensorkeep.maintenance.prune import apply as pruning
from tensorkeep.refs import parse_run
from tests.faults import disk
from tests.faults.kills import KILLS, interrupted
from tests.faults.processes import STRESS, Child
from tests.faults.sites import DIRECT, SERVED, at
from tests.faults.states import noise, state, steps, train
from tests.support import repo_of


def save(registry, say):
    with registry.start_run("a", resume=True) as run:
        say("ready")
        say(run.save(state(4), step=4).result().step)


def before_save(registry):
    train(registry, "a", range(4))
    return {0, 1, 2, 3}, {4}


def resume(registry, say):
    """A whole attempt. Its save makes the policy remove one checkpoint and slim another."""
    say("ready")
    with registry.start_run("a", resume=True) as run:
        run.log({"loss": 0.5}, step=3)
        say(run.save(state(3), step=3).result().step)
    assert (registry.run("a").status, len(registry.attempts("a"))) == ("finished", 2)
    assert registry.history("a", "loss") == [(3, 0.5)]


def before_resume(registry):
    train(registry, "a", range(3), keep=tk.Keep(last=2, optimizer_last=1))
    return {2}, {1, 3}


def routine(registry, say):
    run = repo_of(registry).query(lambda tx: runs.get(tx, parse_run("a")))
    say("ready")
    pruning.routine(repo_of(registry), run.id, backend_of(registry).mirror.registered)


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


def whole_steps(registry):
    found = [each.step for each in disk.assert_all_whole(registry)]
    assert len(set(found)) == len(found), "a save counted twice"
    return set(found)


OPERATIONS = {
    "save": (before_save, save, 12),
    "routine": (before_routine, routine, 8),
    "prune": (before_prune, prune, 3),
    "gc": (before_gc, gc, 8),
    "repack": (before_repack, gc, 15),
    "compact": (before_compact, compact, 15),
    "inflate": (before_inflate, compact, 15),
}
"""What to prepare, what to kill, and how many steps that has at least in a folder."""
OVER_HTTP = {"resume": (before_resume, resume, 20), "prune": OPERATIONS["prune"]}

EVERY_STEP = [
    *itertools.product(DIRECT, OPERATIONS, ["client"], [0], [1]),
    *itertools.product(SERVED, OVER_HTTP, ["client"], [0], [1]),
    *itertools.product(SERVED, ["resume"], ["server"], [0], [1]),
    # Pruning is one request, which a second server may get, and which SIGTERM lets finish.
    *itertools.product(["server", "shared", "s3-server"], ["prune"], ["server"], [0], [1]),
    ("server", "resume", "sigterm", 0, 1),
]
A_SHARE = [
    *itertools.product(["sqlite"], OPERATIONS, ["client"], [0], [4]),
    *itertools.product(["postgres"], OPERATIONS, ["client"], [1], [9]),
    *itertools.product(["s3"], ["save", "repack"], ["client"], [2], [6]),
    ("server", "resume", "client", 9, 19),
    ("server", "resume", "server", 8, 23),
    ("server", "resume", "sigterm", 20, 80),
    ("shared", "resume", "client", 14, 23),
    ("two-servers", "resume", "server", 10, 31),
    ("s3-server", "resume", "server", 17, 31),
]


@pytest.mark.parametrize(
    ("site", "operation", "victim", "first", "stride"),
    EVERY_STEP if STRESS > 1 else A_SHARE,
    indirect=["site"],
)
def test_a_kill_at_each_step_loses_nothing_and_leaves_nothing(
    site, operation, victim, first, stride, tmp_path, tally
):
    registry, acknowledged = site.registry, 0
    prepare, work, least = (OPERATIONS | OVER_HTTP)[operation]
    certain, open_ = prepare(registry)
    backup = disk.Backup(registry, tmp_path / "backup")
    if victim != "client":
        with site.serving():
            site.client.runs()  # A client waits only for a server that it has once reached.
    for kills, step in enumerate(itertools.count(first, stride)):
        backup.restore()
        killed, heard = KILLS[victim](site, work, step)
        needed, acknowledged = certain | set(heard), acknowledged + len(heard)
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
    assert kills
    # S3 has no syncs, and each of two servers gets half of the requests.
    assert step >= (least // 2 if "s3" in site.name or len(site.servers) > 1 else least)
    tally(kills=kills, acknowledged_saves=acknowledged)


def rebuild(registry, say):
    say("ready")
    registry.rebuild()


@at(DIRECT, ["sqlite", "postgres"])
@pytest.mark.parametrize("catalog", ["lost", "old"])
def test_a_killed_rebuild_can_be_run_again(site, catalog, tmp_path, tally):
    original = site.registry
    train(original, "a", range(2))
    old = disk.Backup(original)
    train(original, "a", range(2, 4))
    original.pin("a@1")
    original.remove("a@0")
    original.gc(empty_trash=True)
    backup = disk.Backup(original, tmp_path / "backup")
    for step in itertools.count():
        backup.restore()
        if catalog == "lost":
            disk.lose_catalog(original)
        else:
            old.restore_catalog()
        with Child(original, interrupted, rebuild, step) as child:
            killed = child.wait()
        registry = disk.reopened(original)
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
    assert step >= (2 if site.name == "s3" else 4)
    tally(kills=step)


def busy(registry, say, first, open_directly):
    """Train under a policy, with compaction and collection between the saves."""
    keep, direct = tk.Keep(last=3, optimizer_last=2), open_directly()
    with registry.start_run("a", keep=keep, resume=True) as run:
        for step in itertools.count(first):
            say(run.save(state(step), step=step).result().step)
            if step % 3 == 0:
                direct.compact()
            if step % 4 == 0:
                direct.gc(empty_trash=True)


@at(DIRECT + SERVED, ["sqlite", "postgres", "shared"])
def test_kills_at_random_moments_lose_nothing_that_the_policy_keeps(site, tally):
    registry, chance = site.registry, random.Random(1)
    saved, acknowledged = [each.step for each in train(registry, "a", [0])], 0

    def await_a_moment(child):
        # The wait for a save makes the moment independent of the machine's speed.
        for _ in range(chance.randint(1, 2)):
            started = time.monotonic()
            child.hear()
        time.sleep(chance.random() * min(time.monotonic() - started, 0.5))

    for _ in range(kills := 3 * STRESS):
        where = saved[-1] + 1, disk.opener(registry)
        with site.serving(), Child(site.client, busy, *where) as child:
            for server in site.servers:
                await_a_moment(child)
                server.send(signal.SIGKILL)
            await_a_moment(child)
            child.kill()
        acknowledged += len(child.heard)
        found = steps(registry, "a")
        assert found[-1] - child.heard[-1] in (0, 1)
        saved = list(range(found[-1] + 1))
        assert found[-3:] == saved[-3:]
        assert not any(each.slimmed for each in disk.assert_all_whole(registry)[-2:])
    disk.assert_gc_leaves_no_debris(registry)
    assert registry.verify().ok
    tally(kills=kills, server_kills=kills * len(site.servers), acknowledged_saves=acknowledged)


def test_the_next_pruning_clears_up_after_a_killed_trainer(registry):
    train(registry, "a", range(4))
    before = disk.files(registry, "packs")
    with Child(registry, interrupted, save, 3) as child:
        assert child.wait()
    debris = set(disk.files(registry, "packs")) - set(before)
    assert debris
    train(registry, "a", [5])
    assert not debris & set(disk.files(registry, "packs"))
