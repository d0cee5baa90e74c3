"""The compose file: what it declares, and its commands at work together."""

import json
import subprocess
import sys

import httpx
import pytest
import torch
from safetensors.torch import load

import tensorkeep as tk
from tests.deployment.stack import DOCKER, SOURCE, Stack, configuration, filled_in
from tests.server.serving import bearer
from tests.support import eventually, needs

SCORING = """
import torch
def model(config): return torch.nn.Linear(config.width, 1, bias=False)
def score(model, device): return {"error": abs(model.weight.mean().item() - 2)}
"""
TRAINING = """
import torch, tensorkeep as tk
with tk.Registry().start_run("vision/net", config={"width": 8192}) as run:
    for step in range(1, 4):
        run.log({"loss": 1 / step}, step=step)
        run.save({"module.weight": torch.full([1, 8192], float(step))}, step=step)
"""


@pytest.mark.parametrize("name", filled_in())
def test_no_secret_or_address_has_a_default(tmp_path, name):
    variables = filled_in()
    del variables[name]
    refused = configuration(tmp_path, variables)
    assert refused.returncode
    assert name in refused.stderr


def test_services_have_health_checks_volumes_and_one_address(tmp_path):
    variables = filled_in() | {"ADDRESS": "127.0.0.9"}
    services = json.loads(configuration(tmp_path, variables).stdout)["services"]
    lasting = {name for name, each in services.items() if each.get("restart") == "unless-stopped"}
    assert lasting == {"postgres", "s3", "mlflow", "server", "scheduler", "dashboard"}
    assert all(services[name]["healthcheck"] and services[name]["volumes"] for name in lasting)
    ports = [port for each in services.values() for port in each.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.9"}
    users = [
        line for line in (DOCKER / "Dockerfile").read_text().splitlines() if line[:4] == "USER"
    ]
    assert users == ["USER 10001"]


def test_the_direct_ports_can_be_kept_off_the_network(tmp_path):
    variables = filled_in() | {"ADDRESS": "127.0.0.9", "DIRECT_ADDRESS": "127.0.0.1"}
    services = json.loads(configuration(tmp_path, variables).stdout)["services"]
    hosts = {
        name: each["ports"][0]["host_ip"] for name, each in services.items() if "ports" in each
    }
    assert {name for name, host in hosts.items() if host == "127.0.0.1"} == {"postgres", "s3"}
    assert hosts["server"] == "127.0.0.9"


@pytest.fixture
def stack(tmp_path_factory, postgres, postgres_url):
    variables = filled_in() | {"SCHEDULE_EVERY": "2s"}
    services = Stack(tmp_path_factory.mktemp("up"), postgres, postgres_url, variables)
    try:
        services.up()
        yield services
    finally:
        services.down()


@pytest.mark.timeout(600)
def test_a_team_trains_and_evaluates_over_http_and_prunes_on_schedule(
    stack, monkeypatch, cli, tmp_path
):
    needs("mlflow", "3.18")  # The oldest cannot look up a version in PostgreSQL through psycopg 3.
    for name, value in stack.environment("server").items():
        if name.startswith(("AWS_", "TENSORKEEP_")):
            monkeypatch.setenv(name, value)
    registry = tk.Registry()
    server = f"http://127.0.0.1:{stack.ports[8000]}"

    def with_only_a_token(scope, *command):
        made = cli(registry, "token", "create", scope, "--scope", scope, "--project", "vision")
        only = {"TENSORKEEP_URL": server, "TENSORKEEP_TOKEN": made.out, "HOME": str(tmp_path)}
        subprocess.run([sys.executable, *command], env=only | SOURCE, cwd=tmp_path, check=True)
        return made.out

    with_only_a_token("train", "-c", TRAINING)
    with registry.start_run("vision/net", config={"width": 8192}, resume=True) as directly:
        directly.save({"module.weight": torch.full([1, 8192], 4.0)}, step=4)

    (tmp_path / "scoring.py").write_text(SCORING)
    command = ["eval", "vision/net", "--watch", "--model", "scoring:model", "--fn", "scoring:score"]
    secret = with_only_a_token("evaluate", "-m", "tensorkeep", *command)
    assert [c.metrics["error"] for c in registry.checkpoints("vision/net")] == [1, 0, 1, 2]

    registry.promote("vision/net@1", "detector", alias="prod")
    registry.set_policy("vision/", tk.Keep(last=1, best="error:min"))
    eventually(lambda: [c.step for c in registry.checkpoints("vision/net")] == [1, 2, 4], 120)
    assert eventually(lambda: registry.status().last_pass).failures == []

    def weights(ref, token):
        where = f"{server}/v1/weights"
        return httpx.get(where, params={"ref": ref}, headers=bearer(token.strip()), timeout=120)

    assert load(weights("models:/detector@prod", secret).content)["weight"].mean() == 1
    other = cli(registry, "token", "create", "other", "--project", "speech").out
    answers = {
        weights(ref, other).text.replace(ref, "REF")
        for ref in ("models:/detector@prod", "models:/detector@no", "models:/nothing/1")
    }
    assert [json.loads(each)["error"] for each in answers] == ["NotFoundError"]

    mlflow = httpx.Client(base_url=f"{registry.mlflow_uri}/api/2.0/mlflow/", timeout=60)
    found = mlflow.get("experiments/get-by-name", params={"experiment_name": "vision"}).json()
    search = {"experiment_ids": [found["experiment"]["experiment_id"]]}
    (mirrored,) = mlflow.post("runs/search", json=search).json()["runs"]
    assert mirrored["data"]["params"] == [{"key": "width", "value": "8192"}]
    assert mlflow.post("logged-models/search", json=search).json()["models"]

    assert httpx.get(f"http://127.0.0.1:{stack.ports[8333]}/checkpoints").status_code == 403
    assert not httpx.get(f"http://127.0.0.1:{stack.ports[8501]}/_stcore/host-config").is_success
    # As at the next `up`.
    for name in ("bucket", "migrate"):
        stack.wait(name, stack.start(name))
    assert registry.verify().ok
