"""Databricks is refused from its URI. No test here lets a worker start, so none can connect."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.catalog import schema
from tests.support import repo_of

URIS = ["databricks", "databricks://profile", "databricks-uc", "databricks-uc://profile"]


@pytest.fixture(autouse=True)
def _no_worker(monkeypatch, tmp_path):
    asked = []

    def worker(registry, home):
        asked.append(home)
        raise OSError("no worker may start")

    monkeypatch.setattr("tensorkeep.tracking.worker_client._Process", worker)
    yield
    shutil.rmtree(tmp_path)  # With no catalog, nothing is left to send when this process exits.
    assert asked == []


def refused(source):
    return pytest.raises(tk.InvalidInputError, match=f"{source}.* names Databricks.*mlflow=False")


def train(registry):
    with registry.start_run("r", resume=True) as run:
        run.save({"w": torch.ones(1)}, step=0)


@pytest.mark.parametrize("uri", URIS)
def test_as_an_argument(uri, tmp_path, cli):
    with refused("tracking URI"):
        tk.Registry(tmp_path / "new", mlflow=uri)
    assert "names Databricks" in cli(tmp_path / "new", "init", "--mlflow", uri).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
@pytest.mark.parametrize("uri", URIS[:3])
def test_from_the_environment(uri, variable, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, uri)
    with refused(variable):
        train(tk.Registry(tmp_path))
    assert tk.Registry(tmp_path).runs() == []
    train(tk.Registry(tmp_path, mlflow=False))
    train(tk.Registry(tmp_path))  # It remembers that it has no mirror.
    assert tk.Registry(tmp_path).weights("r")["w"].tolist() == [1.0]


def test_from_an_active_run(tmp_path, monkeypatch):
    # A real active run would have to connect to Databricks.
    run = SimpleNamespace(info=SimpleNamespace(run_id="0" * 32))
    module = SimpleNamespace(active_run=lambda: run, get_tracking_uri=lambda: "databricks")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mlflow", module)
        with refused("active MLflow run"):
            train(tk.Registry(tmp_path))
        train(tk.Registry(tmp_path, mlflow=False))
    assert len(tk.Registry(tmp_path).attempts("r")) == 1


def test_a_registry_that_remembers_it_opens_and_can_leave_it(registry, cli):
    train(registry)
    repo_of(registry).changed(lambda tx: schema.update(tx, mlflow="databricks"))
    opened = tk.Registry(registry.url)
    assert opened.record("r", {"test": 1}).metrics == {"test": 1}
    for call in (lambda: train(opened), opened.sync, lambda: opened.get("models:/net/1")):
        with refused("registry's tracking URI"):
            call()
    train(registry)
    assert cli(registry, "init", "--mlflow", "off").code == 0
    train(tk.Registry(registry.url))
