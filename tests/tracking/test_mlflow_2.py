"""Against a real MLflow 2 server, which .ci/run installs."""

import os
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow.entities import Metric

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.tracking.mlflow_client import log_metrics
from tests.support import missing
from tests.tracking.servers import Server

PROGRAMS = Path(__file__).parents[2] / ".tools/mlflow2/bin"


@pytest.fixture
def server(tmp_path):
    if not (PROGRAMS / "mlflow").exists():
        missing("MLflow 2 is not in .tools/mlflow2")
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    server = Server(tmp_path, python=PROGRAMS / "python", PATH=path, PYTHONPATH="")
    try:
        server.start()
        yield server
    finally:
        server.stop()


def test_a_checkpoint_with_a_nan_does_not_stop_the_mirror(server, use_mlflow, tmp_path):
    registry, client = tk.Registry(tmp_path / "runs", mlflow=server.uri), use_mlflow(server.uri)
    with registry.start_run("diverged/r") as run:
        run.save({"w": torch.ones(2)}, step=1, metrics={"val": float("nan"), "lr": 0.1})
    assert registry.sync().left == 0
    run_id = registry.run(run).mlflow_run_id
    (sent,) = client.get_metric_history(run_id, "val")
    log_metrics(client, run_id, [sent, Metric("val", float("nan"), sent.timestamp, 2)])
    assert [each.step for each in client.get_metric_history(run_id, "val")] == [1, 2]


def test_it_gets_runs_params_metrics_and_versions_and_the_user_hears_what_it_lacks(
    server, use_mlflow, tmp_path, caplog
):
    registry, client = tk.Registry(tmp_path / "runs", mlflow=server.uri), use_mlflow(server.uri)
    with registry.start_run("r", config={"lr": 0.1}) as run:
        for step in range(3):
            run.log({"loss": 3 - step}, step=step)
            run.save({"w": torch.full((2,), float(step))}, step=step, metrics={"val": step})
    registry.record("r@0", {"test": 0.5})
    assert registry.sync().left == 0
    assert caplog.text.count("has no logged models") == 1

    remote = client.get_run(registry.run("r").mlflow_run_id)
    assert (remote.info.status, remote.data.params) == ("FINISHED", {"lr": "0.1"})
    assert remote.data.metrics == {"loss": 1, "val": 2, "test": 0.5}
    assert len(client.get_metric_history(remote.info.run_id, "val")) == 3
    # Such a server cannot load tensorkeep's plugin, so the run's files must not need it.
    assert remote.info.artifact_uri.startswith("mlflow-artifacts:")
    assert [path.read_text() for path in tmp_path.rglob("config.yaml")] == ["lr: 0.1\n"]

    promote = backend_of(registry).checkpoints.promote
    repeated = [promote("r@1", "net", "champion", "once", "", "nets:build") for _ in range(2)]
    assert [each.version for each in repeated] == [1, 1]
    folder = Path(mlflow.artifacts.download_artifacts("models:/net/1", dst_path=tmp_path / "out"))
    assert "model: nets:build" in (folder / "MLmodel").read_text()
    registry.prune("r", keep=tk.Keep(last=1))
    assert [each.step for each in registry.checkpoints("r")] == [1, 2]
    assert registry.weights("models:/net@champion")["w"].tolist() == [1.0, 1.0]
    client.delete_model_version("net", "1")
    registry.remove("r@1")
    registry.gc(empty_trash=True)
    assert registry.sync().left == 0
