"""The mirror as users meet it: through its worker process, with the embedded MLflow."""

import json
import os
import shutil
import signal
import subprocess
import sys

import mlflow
import psutil
import pytest
import torch

import tensorkeep as tk
from tensorkeep.tracking import sqlite_uris
from tests.support import eventually

TRAIN = """
import json, os, sys, time, psutil, tensorkeep as tk
registry = tk.Registry(sys.argv[1])
with registry.start_run(sys.argv[2]) as run:
    for step in range(50):
        run.log({"loss": step}, step=step)
    workers = [child.pid for child in psutil.Process().children()]
    if (child := os.fork()) == 0:  # Like a DataLoader's worker, it inherits the socket.
        if sys.argv[2] == "killed":
            sys.stdin.read()
        sys.exit()
    if sys.argv[2] != "killed":
        os.waitpid(child, 0)
    print(json.dumps(workers), flush=True)
    if sys.argv[2] != "plain":
        time.sleep(600)
assert "mlflow" not in sys.modules
"""


def train(folder, name):
    return subprocess.Popen(
        [sys.executable, "-c", TRAIN, folder, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def weights(value):
    return {"w": torch.full((2,), float(value))}


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory, embedded_database):
    folder = tmp_path_factory.mktemp("mirrored")
    shutil.copy(embedded_database, folder)
    return tk.Registry(folder)


def test_processes_make_one_database_and_one_stopped_by_ctrl_c_still_flushes(tmp_path):
    (tmp_path / "mlflow.db.new").write_bytes(b"SQLite format 3\0, cut short by an earlier kill")
    with train(tmp_path, "plain") as plain, train(tmp_path, "stopped") as stopped:
        workers = json.loads(plain.stdout.readline()) + json.loads(stopped.stdout.readline())
        os.killpg(stopped.pid, signal.SIGINT)
        assert plain.communicate() == ("", "")
        assert "KeyboardInterrupt" in stopped.communicate()[1]
    assert plain.returncode == 0
    assert len(workers) == 2
    eventually(lambda: all(map(has_ended, workers)))

    assert [path.name for path in tmp_path.glob("mlflow.db*")] == ["mlflow.db"]
    client = mlflow.MlflowClient(tk.Registry(tmp_path).mlflow_uri)
    runs = client.search_runs([client.get_experiment_by_name("default").experiment_id])
    assert sorted((r.info.run_name, r.info.status) for r in runs) == [
        ("plain", "FINISHED"),
        ("stopped", "KILLED"),
    ]
    for run in runs:
        history = client.get_metric_history(run.info.run_id, "loss")
        assert sorted(each.step for each in history) == list(range(50))


def test_the_worker_ends_with_a_killed_parent_whose_forked_child_lives_on(tmp_path):
    with train(tmp_path, "killed") as process:
        (worker,) = json.loads(process.stdout.readline())
        process.kill()
        eventually(lambda: has_ended(worker))


def test_a_promoted_checkpoint_is_served_by_name_and_outlasts_its_policy(mirrored):
    with mirrored.start_run("promoted", keep=tk.Keep(last=1)) as run:
        first = run.save(weights(1), step=1).result()
        assert mirrored.promote(first, "net", alias="prod") == tk.ModelVersion(
            "net", 1, "prod", first
        )
        for step in (2, 3):
            run.save(weights(step), step=step)
    assert [each.step for each in mirrored.checkpoints("promoted")] == [1, 3]
    assert mirrored.weights("models:/net@prod")["w"].tolist() == [1.0, 1.0]
    assert mirrored.status().mlflow_backlog == 0
    with pytest.raises(tk.ConflictError, match="registered in MLflow as net/1"):
        mirrored.remove(first)
    with pytest.raises(tk.NotFoundError, match="aliases: prod"):
        mirrored.get("models:/net@best")


def test_an_active_run_in_another_mlflow_is_used_and_asked(
    mirrored, embedded_database, tmp_path, use_mlflow
):
    mirrored.start_run("settles on the embedded one").close()
    client = use_mlflow(
        sqlite_uris.of_sqlite(shutil.copy(embedded_database, tmp_path / "other.db"))
    )
    with mlflow.start_run() as mine, mirrored.start_run("elsewhere") as run:
        for step in (1, 2, 3):
            run.save(weights(step), step=step)
    mlflow.register_model(f"runs:/{mine.info.run_id}/elsewhere-step-1", "theirs")
    assert len(client.search_logged_models([mine.info.experiment_id])) == 3

    mirrored.prune("elsewhere", keep=tk.Keep(last=1))
    assert [each.step for each in mirrored.checkpoints("elsewhere")] == [1, 3]


def test_results_recorded_just_before_exit_reach_mlflow(mirrored):
    with mirrored.start_run("scored") as run:
        run.save(weights(0), step=0)
    script = "import sys, tensorkeep as tk\n"
    script += "registry = tk.Registry(sys.argv[1]); registry.record('scored', {'test': 0.5})"
    subprocess.run([sys.executable, "-c", script, mirrored.url], check=True)
    remote = mlflow.MlflowClient(mirrored.mlflow_uri).get_run(mirrored.run("scored").mlflow_run_id)
    assert remote.data.metrics == {"test": 0.5}


def test_a_worker_that_was_killed_is_replaced(mirrored):
    mirrored.start_run("before").close()
    worker = mirrored._backend.mirror._client._worker.process
    worker.kill()
    worker.wait()
    mirrored.start_run("after").close()
    assert mirrored.run("after").mlflow_run_id


def test_without_a_mirror_nothing_waits_and_model_names_are_explained(registry):
    with registry.start_run("r") as run:
        run.save(weights(0), step=0)
    assert registry.sync() == tk.SyncReport(0, 0)
    for call in (lambda: registry.promote("r", "net"), lambda: registry.get("models:/net/1")):
        with pytest.raises(tk.InvalidInputError, match="not mirrored to MLflow"):
            call()
