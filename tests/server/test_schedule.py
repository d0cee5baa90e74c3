"""`serve --schedule`: one process that serves and maintains."""

import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch

import tensorkeep as tk
from tensorkeep.catalog import holds
from tensorkeep.maintenance.schedule import run_pass
from tensorkeep.server.schedule import scheduled
from tensorkeep.tasks import check_abandoned
from tests.server.serving import Server
from tests.states import saved
from tests.support import eventually, repo_of


def test_the_server_maintains_outlives_a_failing_pass_and_stops_cleanly(registry, tmp_path):
    weights = torch.randn(10_000)
    for step in range(7):
        saved(registry, {"w": weights + step * 1e-6}, step=step)
    registry.set_policy("run", tk.Keep(last=6))
    identity = tmp_path / "registry/store/tensorkeep.json"

    with Server(registry, tmp_path, "--schedule", "100ms") as server:
        first = eventually(lambda: registry.status().last_pass)
        assert first.failures == []
        assert [each.step for each in server.client().checkpoints("run")] == [1, 2, 3, 4, 5, 6]
        mapped = psutil.Process(server.process.pid).memory_maps()
        assert not any("libtorch" in each.path for each in mapped)

        identity.rename(tmp_path / "away")
        eventually(lambda: "is not this registry's store" in server.log.read_text())
        assert server.http.get("/healthz").is_success
        (tmp_path / "away").rename(identity)
        eventually(lambda: not registry.status().last_pass.failures)

        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "removed 1 checkpoint" in server.process.stdout.read()
    assert "Traceback" not in server.log.read_text()
    assert repo_of(registry).query(lambda tx: holds.find(tx, "lock")) == []


def test_a_crash_is_logged_and_sigterm_frees_the_lock_of_a_pass_at_work(registry, caplog):
    saved(registry, {"w": torch.ones(2)})
    repo, at_work, calls = repo_of(registry), threading.Event(), []

    def endless():
        at_work.set()
        while True:
            check_abandoned()
            time.sleep(0.01)

    def one_pass():
        calls.append(None)
        if len(calls) == 1:
            raise KeyError("unforeseen")
        run_pass(repo, None, endless)

    def serve_until_terminated():
        with scheduled(one_pass, timedelta(milliseconds=1)):
            assert at_work.wait(60)
            assert repo.query(lambda tx: holds.live(tx, "lock"))
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        serve_until_terminated()
    eventually(lambda: not repo.query(lambda tx: holds.find(tx, "lock")))
    assert "KeyError: 'unforeseen'" in caplog.text


@pytest.mark.parametrize("interval", ["hourly", "0s", "60", ""])
def test_a_bad_interval_is_refused_before_listening(registry, cli, interval):
    cli(registry, "init", "--mlflow", "off")
    done = cli(registry, "serve", "--port", "0", "--schedule", interval)
    assert (done.code, done.out) == (1, "")
    assert f"--schedule={interval!r} is not a length of time" in done.err


def test_serving_a_folder_with_no_registry_names_the_first_steps(registry, cli, tmp_path):
    done = cli(registry, "serve", "--port", "0")
    assert done.code == 1
    assert "`tensorkeep init`, then `tensorkeep token create NAME --scope train`" in done.err
    assert list(tmp_path.iterdir()) == []
