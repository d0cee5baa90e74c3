"""What MLflow cannot vouch for stays: when it is absent, replaced, or in two places."""

import shutil
import socket

import mlflow
import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import outbox, runs
from tensorkeep.maintenance.prune import apply
from tensorkeep.refs import Target
from tensorkeep.tracking import sqlite_uris, uris, versions
from tensorkeep.tracking.worker_service import WorkerService
from tests.support import repo_of


def train(registry, *steps, **options):
    with registry.start_run("r", resume=True, **options) as run:
        for step in steps:
            model = torch.nn.Linear(2, 2)
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            run.save({"model": model, "optimizer": optimizer}, step=step).result()


def steps(registry):
    return [each.step for each in registry.checkpoints("r")]


def asking(registry, uri):
    """Makes the registry ask as a new process would, with the worker's part done in this one."""
    service = WorkerService(registry.url, uri)
    backend_of(registry).mirror.registered = lambda ids: service.registered(uri, list(ids))
    return service


def test_nothing_goes_while_the_database_is_away_or_a_new_one_stands_in(
    tmp_path, embedded_database, caplog
):
    database, registry = tmp_path / "mlflow.db", tk.Registry(tmp_path)
    shutil.copy(embedded_database, database)
    train(registry, 1, 2, 3, 4)
    registry.promote("r@1", "net", alias="champion")
    registry.remove("r@3")
    # The catalog never hears of these two versions, of which one is in the trash.
    client = mlflow.MlflowClient(registry.mlflow_uri)
    for saved in (registry.get("r@2"), registry.trash("r")[0].checkpoint):
        client.create_model_version("net", uris.of_checkpoint(saved, registry.url))

    def nothing_goes(why):
        plan = registry.prune("r", keep=tk.Keep(last=1))
        assert (plan.removed, plan.slimmed) == ([], [])
        assert why in plan.kept[0].reasons[0]
        assert registry.prune("r", keep=tk.Keep(last=9, optimizer_last=1)).slimmed == []
        with pytest.raises(tk.ConflictError, match=f"{why}.*sync --forget"):
            registry.remove("r@2")
        registry.gc(empty_trash=True)
        assert 3 in [each.checkpoint.step for each in registry.trash("r")]
        assert any(why in line and "are kept" in line for line in caplog.messages)

    database.rename(tmp_path / "away.db")
    nothing_goes("mlflow.db is missing")
    train(registry, 5, 6, keep=tk.Keep(last=1))
    assert steps(registry) == [1, 2, 4, 6]  # MLflow never heard of 5.
    assert not database.exists()
    with pytest.raises(tk.UnavailableError, match="Put it back"):
        registry.get("models:/net@champion")

    shutil.copy(embedded_database, database)
    registry.sync()
    registry.promote("r@6", "net")  # The champion's name and number, in the wrong database.
    nothing_goes("lost what it knew")

    (tmp_path / "away.db").replace(database)
    registry.prune("r")
    registry.gc(empty_trash=True)
    assert steps(registry) == [1, 2, 3, 6]
    assert registry.get("models:/net@champion").step == 1


@pytest.mark.parametrize("replaced", [False, True])
def test_what_is_gone_for_good_can_be_forgotten(
    local, embedded_database, replaced, monkeypatch, in_process
):
    registry = local.registry
    train(registry, 1, 2, 3)
    local.sync()
    local.service.promote(local.uri, registry.get("r@1").id, "net", None)
    # Elsewhere, because this process has connections to the database at the old path.
    folder = shutil.move(local.folder, local.folder.with_name("moved"))
    (folder / "mlflow.db").unlink()
    registry, uri = tk.Registry(folder, mlflow=False), sqlite_uris.of_sqlite(folder / "mlflow.db")
    if replaced:
        shutil.copy(embedded_database, folder)
    # Making a database takes ten seconds.
    monkeypatch.setattr(
        "tensorkeep.tracking.mlflow_client._create",
        lambda path: shutil.copy(embedded_database, path),
    )
    service = asking(registry, uri)
    assert registry.prune("r", keep=tk.Keep(last=1)).removed == []

    assert service.forget(uri) == ["net/1"]
    service.promote(uri, registry.get("r@2").id, "new", None)
    assert service.forget(uri) == []
    registry.prune("r", keep=tk.Keep(last=1))
    assert steps(registry) == [2, 3]


def test_a_known_version_outlasts_the_mirror_until_it_is_forgotten(local, cli):
    train(local.registry, 1, 2, 3)
    local.service.promote(local.uri, local.registry.get("r@1").id, "net", None)
    cli(local.registry, "init", "--mlflow", "off")
    assert "sync --forget" in cli(local.registry, "rm", "r@1").err
    local.registry.prune("r", keep=tk.Keep(last=1))
    assert steps(local.registry) == [1, 3]
    assert cli(local.registry, "sync", "--forget").code == 0
    assert local.registry.remove("r@1").trashed


def test_the_record_of_recent_versions_is_not_carried_over_to_another_database(
    local, monkeypatch, tmp_path
):
    monkeypatch.setattr(versions, "_OVERLAP_MILLISECONDS", 0)
    train(local.registry, 1)
    local.sync()
    saved, database = local.registry.get("r"), local.folder / "mlflow.db"
    local.client.create_registered_model("net")
    without = database.read_bytes()
    local.client.create_model_version("net", uris.of_checkpoint(saved, "x"))
    original = database.read_bytes()

    database.write_bytes(without)
    for _ in range(2):
        local.client.create_model_version("net", "s3://bucket/later")
    assert local.registered(saved) == {}
    database.write_bytes(original)
    assert local.registered(saved) == {saved.id: "registered in MLflow as net/1"}


@pytest.fixture
def apart(registry, tmp_path, embedded_database, monkeypatch, use_mlflow):
    """A tracking database, and a Model Registry that $MLFLOW_REGISTRY_URI names."""
    uri = sqlite_uris.of_sqlite(shutil.copy(embedded_database, tmp_path / "tracking.db"))
    models = sqlite_uris.of_sqlite(shutil.copy(embedded_database, tmp_path / "models.db"))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", models)
    train(registry, 1, 2, 3)
    return uri, use_mlflow(uri)


def test_a_process_without_the_variable_asks_where_the_version_was_made(
    apart, registry, monkeypatch, tmp_path
):
    uri, client = apart
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_REGISTRY_URI")
        WorkerService(registry.url, uri).sync(uri)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "sqlite:///models.db")
    WorkerService(registry.url, uri).promote(uri, registry.get("r@1").id, "net", "champion")
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    monkeypatch.chdir(registry.url)

    cron = asking(registry, uri)
    assert registry.prune("r", keep=tk.Keep(last=1)).kept[0].reasons == (
        "registered in MLflow as net/1",
    )
    assert steps(registry) == [1, 3]
    assert cron.resolve(uri, "models:/net@champion") == (registry.get("r@1").id, None)
    (tmp_path / "models.db").rename(tmp_path / "away.db")
    with pytest.raises(tk.ConflictError, match=r"models\.db is missing"):
        registry.remove("r@1")
    (tmp_path / "away.db").rename(tmp_path / "models.db")
    client.delete_model_version("net", "1")
    assert registry.remove("r@1").trashed


def test_the_model_registry_of_a_training_is_asked_too(apart, registry, monkeypatch):
    uri, _ = apart
    WorkerService(registry.url, uri).sync(uri)
    mlflow.register_model(f"runs:/{registry.run('r').mlflow_run_id}/r-step-2", "theirs")
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    asking(registry, uri)
    registry.prune("r", keep=tk.Keep(last=1))
    assert steps(registry) == [2, 3]


def test_a_version_that_an_earlier_release_made_somewhere_protects(apart, registry, monkeypatch):
    uri, client = apart
    first = registry.get("r@1")
    WorkerService(registry.url, uri).promote(uri, first.id, "net", None)
    # Such a release noted the version, but not its Model Registry.
    with repo_of(registry).change() as tx:
        trace = outbox.mlflow_checkpoints(tx, [first.id])[first.id]
        outbox.set_mlflow_run(tx, trace.run_id, trace.run._replace(registries=()))
    client.delete_logged_model_tag(trace.model_id, uris.NOTED_TAG)
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    asking(registry, uri)
    registry.prune("r", keep=tk.Keep(last=1))
    assert steps(registry) == [1, 3]


def test_a_namesake_in_the_callers_mlflow_does_not_speak_for_a_promoted_version(
    local, tmp_path, embedded_database, use_mlflow
):
    theirs = sqlite_uris.of_sqlite(shutil.copy(embedded_database, tmp_path / "theirs.db"))
    client, registry = use_mlflow(theirs), local.registry
    with mlflow.start_run(experiment_id="0") as lent:
        train(registry, 1, 2, 3)
    local.service.promote(local.uri, registry.get("r@1").id, "net", None)
    mlflow.register_model(f"runs:/{lent.info.run_id}/r-step-2", "net")
    asking(registry, local.uri)
    assert registry.prune("r", keep=tk.Keep(last=1)).removed == []

    client.delete_model_version("net", "1")
    (local.folder / "mlflow.db").rename(tmp_path / "away.db")
    asking(registry, local.uri)
    plan = registry.prune("r", keep=tk.Keep(last=1))
    assert steps(registry) == [1, 3]
    assert "net/1 is not there" in plan.kept[0].reasons[0]


def test_routine_pruning_asks_again_when_the_mirror_has_voided_its_answer(registry):
    train(registry, 1, 2)
    registry.set_policy("r", tk.Keep(last=1))
    repo, first, asked = repo_of(registry), registry.get("r@1").id, []

    def ask(ids):
        if not asked:
            repo.changed(lambda tx: outbox.mark_mirrored(tx, first))
        asked.append(set(ids))
        return {}

    repo.changed(lambda tx: outbox.mark_mirrored(tx, first))
    apply.routine(repo, repo.query(lambda tx: runs.named(tx, Target("default", "r"))).id, ask)
    assert (steps(registry), asked) == ([2], [{first}, {first}])


def test_a_backup_that_is_rebuilt_while_the_database_is_away_asks_it_later(local, tmp_path):
    train(local.registry, 1)
    local.sync()
    backup = (local.folder / "catalog.db").read_bytes()
    train(local.registry, 2, 3)
    local.service.promote(local.uri, local.registry.get("r@2").id, "net", None)
    folder = shutil.copytree(local.folder, tmp_path / "restored")
    (folder / "catalog.db").write_bytes(backup)
    (folder / "mlflow.db").unlink()
    uri = sqlite_uris.of_sqlite(folder / "mlflow.db")
    tk.Registry(folder, mlflow=uri).rebuild()

    shutil.copy(local.folder / "mlflow.db", folder)
    registry = tk.Registry(folder, mlflow=False)
    asking(registry, uri)
    registry.set_policy("r", tk.Keep(last=1))
    registry.prune("r")
    assert steps(registry) == [2, 3]


def test_a_model_registry_that_is_down_is_the_one_blamed(apart, registry, monkeypatch):
    uri, _ = apart
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", address)
        service = WorkerService(registry.url, uri)
        with pytest.raises(tk.UnavailableError, match=f"{address} cannot be reached"):
            service.promote(uri, registry.get("r").id, "net", None)
        with pytest.raises(tk.UnavailableError, match=f"{address} cannot be reached"):
            service.resolve(uri, "models:/net/1")
