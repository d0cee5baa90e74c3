"""A copy that is killed, frozen or raced, and one that follows a training."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tests.faults import disk
from tests.faults.processes import STRESS, Child, die_at
from tests.faults.states import state, steps, train
from tests.support import eventually
from tests.transfer.copying import seen


def copying(target, say, source, step):
    die_at(step)
    tk.Registry(source, mlflow=False).copy("a", target)


def test_a_copy_that_is_killed_at_any_step_can_be_repeated(any_registry, other, tmp_path):
    source, target = other, any_registry
    train(source, "a", [0, 1], losses=[0.5, 0.4], keep=tk.Keep(last=2, optimizer_last=1))
    source.pin("a@1")
    expected = seen(source, "a")
    backend_of(target).admin.initialize()
    backup = disk.Backup(target, tmp_path / "backup")
    stride = 1 if STRESS > 1 else 7 if target.url.startswith("/") else 23
    for step in itertools.count(0, stride):
        backup.restore()
        with Child(target, copying, source.url, step) as child:
            killed = child.wait()
        target = disk.reopened(target)
        disk.assert_all_whole(target)
        source.copy("a", target)
        disk.assert_gc_leaves_no_debris(target)
        assert seen(target, "a") == expected
        if not killed:
            break
    assert step >= 20


def before_commit(registry, monkeypatch, action):
    """Do `action` once, when a copy to the registry has written its first checkpoint's bytes."""
    copies = backend_of(registry).copies
    original, actions = copies.receive_checkpoint, [action]

    def receive(*arguments):
        if actions:
            actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(copies, "receive_checkpoint", receive)


@pytest.mark.parametrize("through", ["folder", "server"])
def test_a_copier_that_is_overtaken_harms_nothing(
    registry, other, server, project, through, monkeypatch
):
    def target():
        served = through == "server"
        return server.client(scope="train") if served else tk.Registry(other.url, mlflow=False)

    name, slow = f"{project}/a", target()
    saved = train(registry, name, [0, 1])
    before_commit(slow, monkeypatch, lambda: registry.copy(name, target()))
    report = registry.copy(name, slow)
    assert (report.checkpoints, report.present) == ([], 2)
    direct = server.registry if through == "server" else other
    assert direct.gc().unknown == []
    assert seen(direct, name) == seen(registry, name)
    assert direct.checkpoints(name) == saved


def test_a_checkpoint_that_is_freed_while_a_second_copier_sends_it_stays_freed(
    registry, other, monkeypatch
):
    def overtake():
        registry.copy("a", second := tk.Registry(other.url, mlflow=False))
        second.remove("a@0")
        second.gc(empty_trash=True)

    train(registry, "a", [0, 1])
    before_commit(other, monkeypatch, overtake)
    registry.copy("a", other)
    assert [each.step for each in disk.assert_all_whole(other)] == [1]
    disk.assert_gc_leaves_no_debris(other)


def test_the_checkpoint_on_its_way_is_leased_and_a_later_one_may_go(
    registry, other, monkeypatch, caplog
):
    def prune():
        plan = registry.prune("a", keep=tk.Keep(last=1))
        assert plan.kept[0].reasons[0].startswith(f"leased by a copy to {other.url}")
        registry.gc(empty_trash=True)

    train(registry, "a", range(3))
    before_commit(other, monkeypatch, prune)
    registry.copy("a", other)
    assert [each.step for each in disk.assert_all_whole(other)] == [0, 2]
    assert "removed before their turn" in caplog.text
    assert registry.remove("a@0").trashed


def arrived(registry, name):
    try:
        return steps(registry, name)
    except tk.NotFoundError:
        return []


def test_a_watch_waits_for_the_job_follows_it_and_prunes_as_it_does(registry, other, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "6")
    with ThreadPoolExecutor() as pool:
        watch = pool.submit(tk.Registry(registry.url, mlflow=False).copy, "a", other, watch=True)
        with registry.start_run("a", keep=tk.Keep(last=1)) as run:
            run.save(state(0), step=0)
            with registry.lease("a@0"):
                for step in (1, 2):
                    run.save(state(step), step=step, metrics={"loss": 1 / step})
                    eventually(lambda step=step: arrived(other, "a") == [0, step])
            assert other.run("a").status == "running"
            run.save(state(3), step=3)
        assert [each.step for each in watch.result().checkpoints] == [0, 1, 2, 3]
    assert other.run("a").status == "finished"
    assert steps(other, "a") == steps(registry, "a")
    assert other.history("a", "loss") == [(1, 1.0), (2, 0.5)]


def test_a_watch_rides_out_a_target_that_fails(registry, other, monkeypatch, caplog):
    def fail():
        raise tk.UnavailableError("The disk is full.")

    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "3")
    before_commit(other, monkeypatch, fail)
    with ThreadPoolExecutor() as pool, registry.start_run("a") as run:
        run.save(state(0), step=0).result()
        watch = pool.submit(registry.copy, "a", other, watch=True)
        eventually(lambda: arrived(other, "a"))
    assert watch.result().runs == 1
    assert "The disk is full. The copy goes on trying." in caplog.text
    disk.assert_gc_leaves_no_debris(other)


def watching(target, say, source):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paused = threading.Event()

    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)
        paused.wait(0.5)

    contents = backend_of(source := tk.Registry(source, mlflow=False)).bytes
    contents.read = lambda *at, read=contents.read: (interrupt(), read(*at))
    with pytest.raises(KeyboardInterrupt):
        source.copy("a", target, watch=True)
    say([each.reasons for each in source.explain("a").kept])


def test_ctrl_c_ends_a_watch_and_leaves_no_lease_and_no_file(registry, other):
    with registry.start_run("a") as run:
        run.save(state(0)["model"], step=0).result()
        with Child(other, watching, registry.url) as child:
            assert not child.wait()
    assert child.heard == [[("no policy",)]]
    assert disk.files(other, "packs") == []
    assert other.run("a").status == "lost"
    registry.copy("a", other)
    assert (other.run("a").status, steps(other, "a")) == ("finished", [0])
