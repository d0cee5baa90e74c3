"""Whatever leaves a message for MLflow also sees it delivered."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.tracking import worker_client
from tests.support import eventually

NETS = """
import torch
def build():
    return torch.nn.ParameterDict({"w": torch.zeros(2)})
def score(model, device):
    return {"total": model["w"].sum().item()}
"""
FORKED = """
import multiprocessing
def score():
    registry.record("r@2", {"test": 0.5})
child = multiprocessing.get_context("fork").Process(target=score)
child.start()
child.join()
"""


@pytest.fixture
def mirrored(tmp_path, embedded_database, in_process):
    shutil.copy(embedded_database, tmp_path)
    mirrored = in_process(tmp_path)
    with mirrored.registry.start_run("r") as run:
        for step in (1, 2):
            run.save({"w": torch.ones(2)}, step=step)
    mirrored.sync()
    backend_of(tk.Registry(tmp_path, mlflow=mirrored.uri)).admin.initialize()
    return mirrored


def run_script(mirrored, script):
    start = "import sys, tensorkeep as tk\nregistry = tk.Registry(sys.argv[1])\n"
    subprocess.run([sys.executable, "-c", start + script, mirrored.folder], check=True)


def test_results_of_registries_that_are_dropped_arrive_through_one_worker(mirrored):
    before = set(psutil.Process().children())
    for number in range(20):
        tk.Registry(mirrored.folder).record("r@2", {f"test{number}": number})
    (worker,) = set(psutil.Process().children()) - before
    eventually(lambda: len(mirrored.runs()[0].data.metrics) == 20)
    eventually(lambda: not worker.is_running())


def test_results_of_a_child_of_multiprocessing_arrive(mirrored):
    run_script(mirrored, FORKED)
    assert mirrored.runs()[0].data.metrics == {"test": 0.5}


def test_the_results_of_the_eval_command_arrive(mirrored):
    (mirrored.folder / "nets.py").write_text(NETS)
    command = [sys.executable, "-m", "tensorkeep", "--url", ".", "eval", "r@2"]
    command += ["--model", "nets:build", "--fn", "nets:score"]
    subprocess.run(command, cwd=mirrored.folder, check=True)
    assert mirrored.runs()[0].data.metrics == {"total": 2}


def test_emptying_the_trash_just_before_exit_deletes_the_logged_model(mirrored):
    run_script(mirrored, "registry.remove('r@1'); registry.gc(empty_trash=True)")
    assert list(mirrored.models()) == ["r-step-2"]


def test_an_idle_worker_leaves_and_another_takes_its_place(local, monkeypatch):
    monkeypatch.setattr(worker_client, "_IDLE_SECONDS", 0.1)
    registry = tk.Registry(local.folder)
    with registry.start_run("r") as run:
        first = worker_client.shared(registry.url)._worker.process
        assert first.wait(120) == 0
        assert len(local.runs()) == 1
        # As if it were still on its way out.
        monkeypatch.setattr(first, "poll", lambda: None)
        run.log({"loss": 0.5}, step=1)
    assert local.history(local.runs()[0], "loss") == [(1, 0.5)]


@pytest.mark.skipif(sys.platform != "linux", reason="only there has each thread a priority")
def test_the_worker_yields_the_cpu_until_someone_waits_for_it(local, caplog, monkeypatch):
    def worker():
        return psutil.Process(worker_client.shared(registry.url)._worker.process.pid)

    registry = tk.Registry(local.folder)
    with monkeypatch.context() as patch:
        patch.setattr(worker_client.WorkerClient, "wake", lambda *_: None)
        unsent = registry.start_run("unsent")
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as training:
        try:
            with registry.start_run("r") as run:
                first = worker()
                for process in (training, first):
                    os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
                eventually(lambda: first.nice() == min(os.nice(0) + 10, 19))
                assert os.getsid(first.pid) == os.getsid(0)
                run.log({"loss": 0.5}, step=1)
        finally:
            training.kill()
    assert worker() != first
    mirrored = local.client.get_run(registry.run("r").mlflow_run_id)
    assert local.history(mirrored, "loss") == [(1, 0.5)]
    eventually(lambda: len(local.runs()) == 2)
    unsent.close()
    assert not caplog.records
