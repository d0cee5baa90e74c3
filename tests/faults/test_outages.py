"""A server that is down, silent or cut off from its client, and signals that come meanwhile."""

import signal
import threading
from contextlib import contextmanager

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http import connection
from tensorkeep.backend.http.bytes import HttpBytes
from tensorkeep.catalog import holds
from tensorkeep.refs import parse_run
from tensorkeep.repository.repository import Repository
from tests.api.test_interrupts import before, ctrl_c_until_told, send
from tests.faults import disk
from tests.faults.sites import SERVED, Site, at, gateway
from tests.faults.states import noise, state, steps, train
from tests.support import eventually, repo_of


@contextmanager
def losing_replies(site):
    """A client that gets the reply to each request only when it asks again."""
    asked, lost = set(), []

    def lose(request):
        asked.symmetric_difference_update([request])
        if lost and request in asked:
            lost.append(request)
            return True
        return False

    with site.serving(), gateway([server.port for server in site.servers], lose) as port:
        client = tk.Registry(f"http://127.0.0.1:{port}")
        client.runs()  # A client waits only for a server that it has once reached.
        lost.append(None)
        yield client
    assert len(lost) > 1


@at(SERVED, ["server", "shared"])
def test_each_change_whose_reply_is_lost_takes_effect_once(site, caplog):
    with losing_replies(site) as client:
        with client.start_run("a") as run:
            for step in range(3):
                run.log({"loss": step}, step=step)
                run.save(state(step), step=step).result()
            run.restore(state(0), "a@1")
            run.log({"loss": 9}, step=2)
            assert client.history("a", "loss") == [(0, 0), (1, 1), (2, 9)]
        assert client.pin("a@0").pinned
        assert client.record("a@0", {"score": 1}).metrics == {"score": 1}
        assert client.remove("a@latest").step == 2
        assert client.undelete("a@2").step == 2
        assert client.remove("a@latest").step == 2
    registry = site.registry
    assert [(each.name, each.status) for each in registry.runs()] == [("a", "finished")]
    assert [each.restored_step for each in registry.attempts("a")] == [1]
    assert registry.history("a", "loss", abandoned=True) == [(2, 2)]
    assert [each.action for each in registry.audit("a")] == ["pin", "remove", "undelete", "remove"]
    assert len(registry.evaluations("a@0")) == 1
    disk.assert_gc_leaves_no_debris(registry)
    assert [each.step for each in disk.assert_all_whole(registry)] == [0, 1]
    assert "go through the server" not in caplog.text


@at(["server"], ["server"])
@pytest.mark.parametrize("whole_run", [False, True])
def test_a_repeated_undelete_tells_the_store_what_a_killed_server_did_not(site, whole_run):
    registry, (saved,) = site.registry, train(site.registry, "a", [0])
    registry.remove_run("a") if whole_run else registry.remove(saved)
    trashed = disk.Backup(registry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Repository, "publish", lambda _: None)
        registry.undelete_run("a") if whole_run else registry.undelete(saved)
    route, body = ("undelete/runs", {"run": "a"}) if whole_run else ("undelete", {"ref": saved.ref})
    with site.serving():
        backend_of(site.client).retention.server.ask("POST", route, dict, body=body)
    trashed.restore_catalog()
    with pytest.raises(tk.ConflictError, match="rebuild"):
        registry.gc(empty_trash=True)


def test_a_promotion_whose_reply_is_lost_makes_one_version(tmp_path):
    mirrored = Site("server", tk.Registry(tmp_path / "mirrored"))
    with mirrored.connected() as site, losing_replies(site) as client:
        train(client, "a", [0])
        assert [client.promote("a", "net").version for _ in range(2)] == [1, 2]


@pytest.fixture
def run(site):
    with site.serving(), site.client.start_run("a") as run:
        run.save(state(0), step=0).result()
        yield run


@contextmanager
def outage(site):
    (server,) = site.servers
    server.stop(signal.SIGKILL)
    try:
        yield
    finally:
        server.start()


def assert_nothing_is_held(site):
    repo = repo_of(site.registry)
    eventually(lambda: not repo.query(lambda tx: holds.live(tx, "job") + holds.live(tx, "lease")))


@at(["server"], ["server"])
def test_log_waits_for_no_server_and_its_points_arrive_afterwards(site, run, monkeypatch, caplog):
    (server,) = site.servers
    with outage(site):
        for step in range(300):
            run.log({"loss": step}, step=step)
        eventually(lambda: "The writing of metrics failed" in caplog.text)
    # From here on, a call that waited for a silent server would never return.
    monkeypatch.setattr(connection, "_TIMEOUT", None)
    monkeypatch.setattr(connection, "_BRIEF_TIMEOUT", None)
    server.send(signal.SIGSTOP)
    for step in range(300, 600):
        run.log({"loss": step}, step=step)
    saving = run.save(state(1), step=1)
    server.send(signal.SIGKILL)
    assert saving.result().step == 1
    # Not `history`, which would itself send the points of an open run.
    runs = backend_of(site.registry).runs
    eventually(lambda: len(runs.series(parse_run("a"), "loss", False).steps) == 600)
    assert site.registry.history("a", "loss") == [(step, step) for step in range(600)]
    assert caplog.text.count("The writing of metrics failed") <= 2


@at(["server"], ["server"])
def test_the_history_of_an_open_run_waits_for_the_server(site, run):
    (server,) = site.servers
    server.stop(signal.SIGKILL)
    run.log({"loss": 1}, step=1)
    with before(connection, "check_abandoned", server.start):
        assert site.client.history("a", "loss") == [(1, 1)]


@at(["server"], ["server"])
@pytest.mark.parametrize("again", [False, True])
def test_an_upload_is_whole_after_one_ctrl_c_and_withdrawn_after_two(site, run, again, caplog):
    with (
        before(connection, "check_abandoned", lambda: ctrl_c_until_told(caplog, again=again)),
        pytest.raises(KeyboardInterrupt),
    ):
        run.save({"w": noise(5)}, step=1, background=False)
    assert_nothing_is_held(site)
    assert steps(site.registry, "a") == ([0] if again else [0, 1])
    disk.assert_gc_leaves_no_debris(site.registry)


@at(["server"], ["server"])
def test_ctrl_c_ends_each_wait_in_an_outage_and_the_run_closes_after_it(site, run, caplog):
    def pressing(press):
        return before(connection, "check_abandoned", press)

    with outage(site):
        run.log({"loss": 1}, step=1)
        with (
            pressing(lambda: ctrl_c_until_told(caplog, again=True)),
            pytest.raises(KeyboardInterrupt),
        ):
            run.save(state(1), step=1, background=False)
        for call in (lambda: site.client.load("a@0"), run.close):
            with pressing(lambda: send(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
                call()
    run.close()
    assert (site.registry.run("a").status, steps(site.registry, "a")) == ("finished", [0])
    assert site.registry.history("a", "loss") == [(1, 1)]
    assert_nothing_is_held(site)


@at(["server", "shared"], ["server"])
def test_a_handlers_save_in_an_outage_is_durable_when_it_returns(site, run):
    (server,) = site.servers

    def saving(*_):
        threading.Thread(target=server.start).start()
        run.save(state(2), step=2)
        raise SystemExit(steps(site.registry, "a"))

    server.stop(signal.SIGKILL)
    former = signal.signal(signal.SIGUSR1, saving)
    try:
        with (
            before(connection, "check_abandoned", lambda: send(signal.SIGUSR1)),
            pytest.raises(SystemExit) as ended,
        ):
            run.save(state(1), step=1).result()
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert ended.value.code == [0, 1, 2]
    disk.assert_all_whole(site.registry)


@at(["server", "shared"], ["shared"])
def test_an_outage_that_lasts_fails_the_save_and_the_run_can_be_resumed(site, run, monkeypatch):
    (server,) = site.servers
    with monkeypatch.context() as patch:
        patch.setattr(connection, "_RETRY_SECONDS", 0.2)
        with before(HttpBytes, "commit", lambda: server.stop(signal.SIGKILL)):
            failure = run.save(state(1), step=1).exception()
        assert f"Cannot reach {site.client.url}" in str(failure)
        with pytest.raises(tk.UnavailableError, match="Cannot reach"):
            run.close()
    server.start()
    train(site.client, "a", [2])
    debris = disk.names(site.registry, "packs/")
    site.expire_holds()
    disk.assert_gc_leaves_no_debris(site.registry)
    assert len(disk.names(site.registry, "packs/")) < len(debris)
    assert [each.step for each in disk.assert_all_whole(site.registry)] == [0, 2]
