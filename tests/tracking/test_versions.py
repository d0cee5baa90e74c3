import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from safetensors.torch import load_file

import tensorkeep as tk
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.tracking import sqlite_uris, versions
from tensorkeep.tracking.worker_service import WorkerService


@pytest.fixture
def saved(local):
    """Checkpoints at steps 0 and 1, whose weight is their step."""
    with local.registry.start_run("r", config={"lr": 1}) as run:
        for step in range(2):
            run.save({"module.w": torch.full((2,), float(step))}, step=step)
    local.sync()
    return local.registry.checkpoints("r")


def download(uri, folder):
    path = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
    file = path if path.is_file() else path / "model.safetensors"
    return {name: tensor.tolist() for name, tensor in load_file(file).items()}


def test_every_uri_of_a_checkpoint_yields_its_normalized_weights(local, saved, tmp_path):
    assert local.service.promote(local.uri, saved[1].id, "net", "prod") == 1
    model, version = local.models()["r-step-1"], local.client.get_model_version("net", "1")
    assert version.run_id == model.source_run_id
    forms = [
        "models:/net@prod",
        "models:/net/1/model.safetensors",
        version.source,
        model.model_uri,
        model.artifact_location,
    ]
    for number, uri in enumerate(forms):
        assert download(uri, tmp_path / str(number)) == {"w": [1.0, 1.0]}, uri
    assert not list(local.folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "source",
    [
        lambda model: model.model_uri,
        lambda model: model.artifact_location,
        lambda model: f"runs:/{model.source_run_id}/{model.name}",
    ],
    ids=["id", "location", "name"],
)
def test_a_version_made_by_mlflow_itself_is_found_until_it_is_deleted(local, saved, source):
    assert local.registered(*saved) == {}
    local.client.create_registered_model("net")
    local.client.create_model_version("net", source(local.models()["r-step-0"]))
    assert local.registered(*saved) == {saved[0].id: "registered in MLflow as net/1"}
    assert local.service.resolve(local.uri, "models:/net/1") == (saved[0].id, None)
    local.client.delete_model_version("net", "1")
    assert local.registered(*saved) == {}


def listed(registry):
    return [(v.name, v.version, v.aliases, v.checkpoint.step) for v in registry.versions()]


def test_the_catalog_follows_promotions_at_once_and_mlflows_own_changes_at_a_refresh(local, saved):
    for checkpoint in saved:
        local.service.promote(local.uri, checkpoint.id, "net", "prod", None, None, "nets:build")
    promoted = local.registry.versions()
    assert listed(local.registry) == [("net", 1, (), 0), ("net", 2, ("prod",), 1)]
    local.service.refresh(local.uri)
    for before, after in zip(promoted, local.registry.versions(), strict=True):
        assert replace(before, confirmed=after.confirmed) == after
        assert (after.model, before.confirmed < after.confirmed) == ("nets:build", True)

    local.client.delete_model_version("net", "1")
    local.client.set_registered_model_alias("net", "next", "2")
    local.client.create_registered_model("ui")
    local.client.create_model_version("ui", local.models()["r-step-1"].model_uri)
    local.client.create_model_version("ui", "s3://bucket/another-teams")
    local.service.refresh(local.uri)
    assert listed(local.registry) == [("net", 2, ("next", "prod"), 1), ("ui", 1, (), 1)]


def test_a_refresh_forgets_nothing_while_mlflow_cannot_tell(local, saved):
    local.service.promote(local.uri, saved[0].id, "net", "prod")
    before = local.registry.versions()
    database = (local.folder / "mlflow.db").rename(local.folder / "away.db")
    with pytest.raises(tk.UnavailableError, match="is missing"):
        local.service.refresh(local.uri)
    database.rename(local.folder / "mlflow.db")
    local.client.delete_registered_model("net")
    with closing(sqlite3.connect(local.folder / "mlflow.db")) as connection, connection:
        connection.execute("DELETE FROM logged_models")  # As `mlflow gc` does.
    local.service.refresh(local.uri)
    assert local.registry.versions() == before


def test_ls_dates_the_word_registered_and_drops_it_after_a_sync(local, saved, cli):
    def reasons():
        return cli(local.registry, "ls", "r", "--json").json[0]["reasons"]

    local.service.promote(local.uri, saved[0].id, "net", None)
    when = f"{local.registry.versions()[0].confirmed:%Y-%m-%d %H:%M} UTC"
    local.client.delete_model_version("net", "1")
    assert reasons() == ["no policy", f"registered in MLflow as net/1 (as of {when})"]
    assert cli(local.registry, "init", "--mlflow", local.uri).code == 0
    assert cli(local.registry, "sync").code == 0
    assert reasons() == ["no policy"]


def test_versions_are_found_beyond_the_first_page_and_after_it_was_read(local, saved, monkeypatch):
    monkeypatch.setattr(versions, "_PAGE", 2)
    monkeypatch.setattr(versions, "_OVERLAP_MILLISECONDS", 0)
    models, expected = local.models(), {}
    for checkpoint in saved:
        name = f"net{checkpoint.step}"
        local.client.create_registered_model(name)
        local.client.create_model_version(name, models[f"r-step-{checkpoint.step}"].model_uri)
        for _ in range(3):
            local.client.create_model_version(name, "s3://bucket/model")
        expected[checkpoint.id] = f"registered in MLflow as {name}/1"
        assert local.registered(*saved) == expected


def test_a_postgres_registry_is_mirrored_and_served(
    postgres_url, embedded_database, use_mlflow, tmp_path, monkeypatch
):
    uri = sqlite_uris.of_sqlite(shutil.copy(embedded_database, tmp_path))
    client, service = use_mlflow(uri), WorkerService(postgres_url, uri)
    registry = tk.Registry(postgres_url, store=tmp_path / "bytes", mlflow=False)
    with registry.start_run("r") as run:
        run.log({"loss": 2.0}, step=0)
        checkpoint = run.save({"w": torch.ones(1)}, step=0, metrics={"val": 3.0}).result()
    assert service.sync(uri) == 5
    service.promote(uri, checkpoint.id, "net", "prod")

    assert client.get_run(registry.run("r").mlflow_run_id).data.metrics == {"loss": 2, "val": 3}
    assert service.registered(uri, [checkpoint.id]) == {
        checkpoint.id: "registered in MLflow as net/1"
    }
    monkeypatch.setenv("TENSORKEEP_URL", postgres_url)
    assert download("models:/net@prod", tmp_path / "out") == {"w": [1.0]}


def test_a_version_is_followed_through_copies_and_renames(local, saved):
    local.service.promote(local.uri, saved[0].id, "net", None)
    assert local.registered(*saved) == {saved[0].id: "registered in MLflow as net/1"}
    local.client.copy_model_version("models:/net/1", "copy")
    local.client.delete_registered_model("net")
    local.client.rename_registered_model("copy", "final")
    assert local.registered(*saved) == {saved[0].id: "registered in MLflow as final/1"}


def test_a_version_outlives_its_logged_model_and_its_runs_files(local, saved, tmp_path):
    model = local.models()["r-step-0"]
    mlflow.register_model(model.model_uri, "ui")
    local.service.promote(local.uri, saved[0].id, "net", None)
    get_artifact_repository(model.artifact_location).delete_artifacts()
    get_artifact_repository(local.runs()[0].info.artifact_uri).delete_artifacts()
    local.client.delete_logged_model(model.model_id)
    assert download("models:/net/1", tmp_path / "net") == {"w": [0.0, 0.0]}
    assert download("models:/ui/1", tmp_path / "ui") == {"w": [0.0, 0.0]}
    local.client.delete_registered_model("net")
    assert local.registered(*saved) == {saved[0].id: "registered in MLflow as ui/1"}


def test_references_resolve_or_say_what_there_is(local, saved):
    for checkpoint, alias in zip(saved, ["prod", None], strict=True):
        local.service.promote(local.uri, checkpoint.id, "net", alias)
    local.client.create_registered_model("other")
    local.client.create_model_version("other", "s3://bucket/model")

    def resolve(reference):
        return local.service.resolve(local.uri, reference)[0]

    assert resolve("models:/net@prod") == resolve("models:/net/1") == saved[0].id
    assert resolve("models:/net/latest") == resolve(local.models()["r-step-1"].model_uri)
    assert resolve("models:/net/latest") == saved[1].id
    for reference, message in [
        ("models:/nett@prod", "no model named 'nett'"),
        ("models:/net@best", "its aliases: prod"),
        ("models:/net/3", "newest version of net is 2"),
        ("models:/other/1", "not a tensorkeep checkpoint"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            resolve(reference)
    with pytest.raises(InvalidInputError, match="models:/name@alias"):
        resolve("models:/net")


def test_a_moved_registry_serves_its_weights_and_files(local, saved, in_process, tmp_path):
    local.service.promote(local.uri, saved[1].id, "net", "prod")
    moved = in_process(shutil.move(local.folder, tmp_path / "moved"))
    moved.registry.start_run("later", config={"lr": 2}).close()
    moved.sync()

    assert download("models:/net@prod", tmp_path / "out") == {"w": [1.0, 1.0]}
    configs = [f"runs:/{run.info.run_id}/config.yaml" for run in moved.runs()]
    assert [mlflow.artifacts.load_text(uri) for uri in configs] == ["lr: 1\n", "lr: 2\n"]
    assert not local.folder.exists()


def test_a_rebuilt_catalog_finds_its_runs_models_and_versions_again(local, saved, in_process):
    mlflow.register_model(local.models()["r-step-0"].model_uri, "ui")
    (local.folder / "catalog.db").unlink()
    tk.Registry(local.folder).rebuild()
    rebuilt = in_process(local.folder)
    assert rebuilt.registered(*saved) == {saved[0].id: "registered in MLflow as ui/1"}
    rebuilt.sync()
    (run,) = rebuilt.runs()
    assert len(rebuilt.client.search_logged_models([run.info.experiment_id])) == 2


def test_a_backup_from_before_a_promotion_cannot_remove_the_checkpoint(local, tmp_path):
    with local.registry.start_run("r") as run:
        first = run.save({"w": torch.ones(1)}, step=0).result()
        run.save({"w": torch.ones(1)}, step=1)
    shutil.copy(local.folder / "catalog.db", tmp_path)
    local.service.promote(local.uri, first.id, "net", None)
    shutil.copy(tmp_path / "catalog.db", local.folder)
    with pytest.raises(tk.ConflictError, match="rebuild"):
        local.registry.remove(first)


def test_damaged_weights_are_an_error_and_no_file(local, tmp_path):
    with local.registry.start_run("r") as run:
        checkpoint = run.save({"w": torch.rand(50_000)}, step=0).result()
    local.service.promote(local.uri, checkpoint.id, "net", None)
    pack = max((local.folder / "store").rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[1000] ^= 1
    pack.chmod(0o644)
    pack.write_bytes(data)
    with pytest.raises(MlflowException, match="damaged"):
        download("models:/net/1", tmp_path / "out")
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["config.yaml"]
