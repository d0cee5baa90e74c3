"""The mirror against a real `mlflow server`."""

import signal
import subprocess
import sys
import time

import mlflow
import pytest
import requests
import torch
from safetensors.torch import load, load_file

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tests.support import eventually


def weights(value):
    return {"module.w": torch.full((2,), float(value))}


def steps(registry, run):
    return [each.step for each in registry.checkpoints(run)]


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory, server):
    uri = server.uri.replace("//", "//ann:hunter2@")
    return tk.Registry(tmp_path_factory.mktemp("mirrored"), mlflow=uri)


@pytest.fixture
def client(server, use_mlflow):
    return use_mlflow(server.uri)


def test_a_plain_client_and_the_web_ui_get_configs_and_weights(mirrored, server, client, tmp_path):
    with mirrored.start_run("served", project="vision", config={"lr": 0.1}) as run:
        run.save(weights(7), step=7, metrics={"val": 0.5})
    mirrored.promote("vision/served", "detector", alias="prod")

    remote = client.get_run(mirrored.run("vision/served").mlflow_run_id)
    assert (remote.data.params, remote.data.metrics) == ({"lr": "0.1"}, {"val": 0.5})
    script = "import sys, mlflow\n"
    script += "mlflow.artifacts.download_artifacts('models:/detector@prod', dst_path=sys.argv[1])\n"
    script += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert load_file(tmp_path / "model.safetensors")["w"].tolist() == [7.0, 7.0]

    shown = {"run_uuid": remote.info.run_id, "path": "config.yaml"}
    assert requests.get(f"{server.uri}/get-artifact", shown).text == "lr: 0.1\n"
    model = f"ajax-api/2.0/mlflow/logged-models/{remote.outputs.model_outputs[0].model_id}"
    wanted = {"artifact_file_path": "model.safetensors"}
    file = requests.get(f"{server.uri}/{model}/artifacts/files", wanted)
    assert load(file.content)["w"].tolist() == [7.0, 7.0]


def test_a_version_registered_as_the_web_ui_does_is_protected(mirrored, client, tmp_path):
    with mirrored.start_run("ui") as run:
        for step in (1, 2, 3):
            run.save(weights(step), step=step)
    outputs = client.get_run(mirrored.run("ui").mlflow_run_id).outputs.model_outputs
    model = client.get_logged_model(next(each.model_id for each in outputs if each.step == 1))
    client.create_registered_model("clicked")
    client.create_model_version("clicked", model.artifact_location, model_id=model.model_id)

    plan = mirrored.prune("ui", keep=tk.Keep(last=1))
    assert plan.kept[0].reasons == ("registered in MLflow as clicked/1",)
    assert steps(mirrored, "ui") == [1, 3]
    mlflow.artifacts.download_artifacts("models:/clicked/1", dst_path=str(tmp_path))
    assert load_file(tmp_path / "model.safetensors")["w"].tolist() == [1.0, 1.0]


def test_a_server_that_hangs_delays_close_briefly_and_retention_once(mirrored, server, caplog):
    with mirrored.start_run("hung") as run:
        ids = [run.save(weights(0), step=0).result().id]
        mirrored.sync()
        server.signal(signal.SIGSTOP)
        started = time.monotonic()
    try:
        assert time.monotonic() - started < 15  # Well short of the 30 s for a working server.
        assert "tensorkeep sync" in caplog.text
        assert backend_of(mirrored).mirror.registered(ids) is None
    finally:
        server.signal(signal.SIGCONT)
    assert backend_of(mirrored).mirror.registered(ids) is None
    assert mirrored.sync().left == 0
    assert backend_of(mirrored).mirror.registered(ids) == {}


def test_after_an_outage_in_mid_run_everything_arrives_once(mirrored, server, client, caplog):
    def train(run, numbers):
        for step in numbers:
            run.log({"loss": 1 / (step + 1)}, step=step)
            if step % 100 == 0:
                run.save(weights(step), step=step, metrics={"val": step}).result()

    with mirrored.start_run("outage", keep=tk.Keep(last=1)) as run:
        train(run, range(100))
        mirrored.sync()
        server.stop()
        train(run, range(100, 400))
    # MLflow knows of step 0 and cannot vouch for it. Of the others it has never heard.
    assert steps(mirrored, "outage") == [0, 300]
    with pytest.raises(tk.UnavailableError, match="cannot be reached") as down:
        mirrored.sync()
    assert "tensorkeep sync" in caplog.text
    assert "hunter2" not in caplog.text + str(down.value)

    with mirrored.start_run("outage", resume=True) as run:
        server.start()
        eventually(lambda: mirrored.status().mlflow_backlog == 0)
        train(run, range(400, 500))

    assert steps(mirrored, "outage") == [400]
    experiment = client.get_experiment_by_name("default").experiment_id
    (remote,) = client.search_runs([experiment], "run_name = 'outage'")
    assert remote.info.status == "FINISHED"
    loss = sorted((m.step, m.value) for m in client.get_metric_history(remote.info.run_id, "loss"))
    assert loss == [(step, 1 / (step + 1)) for step in range(500)]
    val = client.get_metric_history(remote.info.run_id, "val")
    assert sorted(m.value for m in val) == [0, 100, 200, 300, 400]
