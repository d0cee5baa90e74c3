"""Kills at each step of tagging, renaming, removing and freeing runs, and of folding tombstones."""

import itertools

import pytest
import sqlalchemy as sa

from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import runs, tables
from tensorkeep.maintenance import folding, gc as collecting
from tensorkeep.refs import parse_run
from tests.faults import disk
from tests.faults.kills import KILLS
from tests.faults.processes import STRESS
from tests.faults.sites import DIRECT
from tests.faults.states import train
from tests.support import repo_of

A, B = "default/a", "default/b"


def two_runs(registry, folder):
    """Returns a backup from before `a` got its attachment, and lost a checkpoint."""
    train(registry, "a", range(3))
    train(registry, "b", [0])
    old = disk.Backup(registry)
    (folder / "notes.txt").write_text("notes")
    with registry.start_run("a", resume=True) as run:
        run.log({"loss": 1.0}, step=2)
        run.attach(folder / "notes.txt")
    registry.remove("a@0")
    return old


def tagged(registry):
    registry.annotate("a", tags={"stage": "draft"})


def removed(registry):
    tagged(registry)
    registry.remove_run("a")


def with_loose_tombstones(registry):
    """Beside a list that the next one takes in."""
    registry.gc(empty_trash=True)
    registry.remove_run("a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folding, "fold", lambda *_: None)
        registry.gc(empty_trash=True)


def annotate(registry, say):
    say("ready")
    registry.annotate("a", tags={"stage": "final"}, note="good")


def rename(registry, say):
    say("ready")
    registry.rename("a", "other/c")


def remove_run(registry, say):
    say("ready")
    registry.remove_run("a")


def undelete_run(registry, say):
    say("ready")
    registry.undelete_run("a")


def free(registry, say):
    say("ready")
    registry.gc(empty_trash=True)


def fold(registry, say):
    """As the pruning after a save does."""
    folding.ROUTINE = 2
    say("ready")
    collecting.after_routine(
        repo_of(registry), parse_run("b"), backend_of(registry).mirror.registered
    )
    assert not disk.marked(registry, lambda event: event == "freed")


def annotated(before):
    return before | {A: ({"stage": "final"}, "good", *before[A][2:])}


def renamed(before):
    return {B: before[B], "other/c": before[A]}


def in_the_trash(before):
    return before | {A: ("removed", 2, sorted(before[A][2] + before[A][3]))}


def as_tagged(before):
    return before | {A: ({"stage": "draft"}, *before[A][1:])}


def gone(before):
    return {B: before[B]}


OPERATIONS = {
    "annotate": (lambda _: None, annotate, annotated),
    "annotate again": (tagged, annotate, annotated),
    "rename": (tagged, rename, lambda before: renamed(as_tagged(before))),
    "remove": (tagged, remove_run, in_the_trash),
    "undelete": (removed, undelete_run, as_tagged),
    "free": (removed, free, gone),
    "fold": (with_loose_tombstones, fold, gone),
}
"""What to prepare, what to kill, and what it makes of the picture of `two_runs`."""
OVER_HTTP = ["annotate", "rename", "remove", "undelete"]

EVERY_STEP = [
    *itertools.product(DIRECT, OPERATIONS, ["client"], [0], [1]),
    *itertools.product(["server"], OVER_HTTP, ["client"], [0], [1]),
    # Each is one request, which a second server may get.
    *itertools.product(["server", "s3-server"], OVER_HTTP, ["server"], [0], [1]),
]
A_SHARE = [
    *itertools.product(["sqlite"], ["annotate", "rename"], ["client"], [3], [9]),
    *itertools.product(["sqlite"], ["remove", "undelete"], ["client"], [4], [3]),
    ("sqlite", "free", "client", 6, 17),
    ("sqlite", "fold", "client", 1, 5),
    ("postgres", "remove", "client", 5, 20),
    ("server", "rename", "server", 6, 40),
]


def assert_no_rows_but_of(registry, count):
    """`count` runs are left, and only the audit log speaks of others."""
    with repo_of(registry).database.read() as tx:
        ids = {run.id for run in runs.find(tx, None, with_trash=True)}
        assert len(ids) == count
        for table in set(tables.metadata.tables.values()) - {tables.events}:
            if "run_id" in table.c:
                assert set(tx.scalars(sa.select(table.c.run_id))) <= ids, table.name


@pytest.mark.parametrize(
    ("site", "operation", "victim", "first", "stride"),
    EVERY_STEP if STRESS > 1 else A_SHARE,
    indirect=["site"],
)
def test_a_kill_leaves_a_run_as_it_was_or_as_it_was_to_be(
    site, operation, victim, first, stride, tmp_path, tally
):
    registry, (prepare, work, outcome) = site.registry, OPERATIONS[operation]
    old = two_runs(registry, tmp_path)
    after = outcome(disk.picture(registry))
    prepare(registry)
    before, backup = disk.picture(registry), disk.Backup(registry, tmp_path / "backup")
    if victim != "client":
        with site.serving():
            site.client.runs()  # A client waits only for a server that it has once reached.

    def check(done):
        found = disk.picture(registry)
        if work is free and not done and A in found:
            assert (found[A][0], found[B]) == ("removed", before[B])
        else:
            assert found in ([after] if done else [before, after])
        disk.assert_all_whole(registry)
        disk.assert_gc_leaves_no_debris(registry)
        assert not disk.marked(registry, lambda event: event == "freed")
        left = {name: each[:3] for name, each in found.items() if each[0] != "removed"}
        assert {name: each[:3] for name, each in disk.picture(registry).items()} == left
        assert_no_rows_but_of(registry, len(left))

    for step in itertools.count(first, stride):
        backup.restore()
        killed, _ = KILLS[victim](site, work, step)
        done, left = victim == "server" or not killed, disk.Backup(registry, tmp_path / str(step))
        check(done)
        for catalog in ["old", "lost"]:
            left.restore()
            old.restore_catalog() if catalog == "old" else disk.lose_catalog(registry)
            assert registry.rebuild().problems == []
            check(done)
        if not killed:
            break
    assert step > first
    tally(kills=(step - first) // stride)
