"""Against `mlflow server --app-name basic-auth`, where an account sees only what it has made."""

import shutil

import mlflow
import pytest
import requests
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.tracking.worker_service import WorkerService
from tests.tracking.servers import Server

PASSWORD = "correct-horse-battery"
SETTINGS = f"""[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///accounts.db
admin_username = admin
admin_password = {PASSWORD}
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("guarded")
    shutil.copy(empty_database, folder / "server.db")
    (folder / "auth.ini").write_text(SETTINGS)
    server = Server(
        folder,
        "--app-name=basic-auth",
        MLFLOW_AUTH_CONFIG_PATH=str(folder / "auth.ini"),
        MLFLOW_FLASK_SERVER_SECRET_KEY="for tests",
    )
    try:
        server.start()
        for name in ("trainer", "stranger"):
            account = {"username": name, "password": PASSWORD}
            url = f"{server.uri}/api/2.0/mlflow/users/create"
            requests.post(url, json=account, auth=("admin", PASSWORD)).raise_for_status()
        yield server
    finally:
        server.stop()


@pytest.fixture
def sign_in(server, registry, monkeypatch, use_mlflow):
    """As a new process of that account would, with the worker's part done in this one."""

    def sign_in(name):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", name)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        service = WorkerService(registry.url, server.uri)
        backend_of(registry).mirror.registered = lambda ids: service.registered(
            server.uri, list(ids)
        )
        return service

    use_mlflow(server.uri)
    return sign_in


@pytest.fixture
def saved(server, registry, sign_in):
    with registry.start_run("r") as run:
        for step in range(4):
            run.save({"w": torch.full((2,), float(step))}, step=step, metrics={"val": step})
    sign_in("trainer").sync(server.uri)
    return registry.checkpoints("r")


def pruned(registry):
    """Why each of the older checkpoints has stayed."""
    plan = registry.prune("r", keep=tk.Keep(last=1))
    return {each.checkpoint.step: each.reasons[0] for each in plan.kept[:-1]}


def model_uri(registry, step):
    outputs = mlflow.MlflowClient().get_run(registry.run("r").mlflow_run_id).outputs.model_outputs
    return next(f"models:/{each.model_id}" for each in outputs if each.step == step)


def test_an_account_that_may_not_see_the_first_experiment_is_mirrored(registry, saved):
    remote = mlflow.MlflowClient().get_run(registry.run("r").mlflow_run_id)
    assert (remote.info.status, remote.data.metrics) == ("FINISHED", {"val": 3})
    assert len(remote.outputs.model_outputs) == 4


def test_a_version_that_the_account_never_saw_protects(server, registry, saved, sign_in):
    sign_in("admin")
    mlflow.register_model(model_uri(registry, 1), "released")
    sign_in("trainer").forget(server.uri)
    kept = pruned(registry)
    assert list(kept) == [1]
    assert "may not see whether released/1 still exists" in kept[1]

    sign_in("admin")
    mlflow.MlflowClient().delete_registered_model("released")
    sign_in("trainer")
    assert list(pruned(registry)) == [1]  # To this account, a deleted model looks hidden too.
    sign_in("admin").forget(server.uri)
    sign_in("trainer")
    assert pruned(registry) == {}


def test_a_version_that_the_catalog_knows_protects_until_it_is_reported_gone(
    server, registry, saved, sign_in
):
    # With no logged model, MLflow keeps no record of the versions that this account could read.
    mlflow.MlflowClient().delete_logged_model(model_uri(registry, 0).removeprefix("models:/"))
    registry.record(saved[0], {"test": 1})
    sign_in("trainer").sync(server.uri)
    admin = sign_in("admin")
    admin.forget(server.uri)
    admin.promote(server.uri, saved[0].id, "known", "champion")
    sign_in("trainer").promote(server.uri, saved[0].id, "own", None)
    assert pruned(registry) == {0: "registered in MLflow as own/1, known/1"}
    mlflow.MlflowClient().delete_model_version("own", "1")
    with pytest.raises(tk.ConflictError, match="may not see whether known/1"):
        registry.remove(saved[0])

    sign_in("admin")
    mlflow.MlflowClient().delete_model_version("known", "1")
    sign_in("admin").forget(server.uri)
    sign_in("trainer")
    assert pruned(registry) == {}


def test_an_account_that_sees_nothing_removes_nothing(server, registry, saved, sign_in):
    stranger = sign_in("stranger")
    kept = pruned(registry)
    assert list(kept) == [0, 1, 2]
    assert "may not see the logged models" in kept[0]
    registry.record(saved[0], {"test": 1})
    with pytest.raises(tk.UnavailableError, match="give this account access"):
        stranger.sync(server.uri)


def test_wrong_credentials_are_named_and_not_shown(server, registry, sign_in):
    registry.start_run("r").close()
    with pytest.raises(tk.UnavailableError, match="MLFLOW_TRACKING_PASSWORD") as refused:
        sign_in("nobody").sync(server.uri)
    assert PASSWORD not in str(refused.value)
