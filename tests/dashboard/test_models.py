"""Promoting and the Models view, on a served registry with a real MLflow."""

import shutil

import pytest
import torch
from playwright.sync_api import expect

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import versions
from tensorkeep_dashboard.views import models
from tensorkeep_dashboard.views.checkpoint import page as checkpoint
from tensorkeep_dashboard.views.storage import page as storage
from tests.dashboard.browser import dashboard
from tests.dashboard.drawing import button, draw, text
from tests.dashboard.using import HOSTILE, figure, press, row, steps, train, visit
from tests.server.serving import Server
from tests.support import repo_of
from tests.tracking.conftest import embedded_database

__all__ = ["embedded_database"]


@pytest.fixture(scope="module")
def served(tmp_path_factory, embedded_database):
    folder = tmp_path_factory.mktemp("served")
    (folder / "registry").mkdir()
    shutil.copy(embedded_database, folder / "registry")
    registry = tk.Registry(folder / "registry")
    backend_of(registry).admin.initialize()
    with Server(registry, folder) as server:
        yield server


@pytest.fixture
def unmirrored(served):
    """What it saves waits in the backlog."""
    return tk.Registry(served.registry.url, mlflow=False)


def test_a_manage_token_promotes_sends_the_backlog_and_refreshes(
    page, served, unmirrored, tmp_path
):
    from mlflow import MlflowClient

    with unmirrored.start_run("gan/faces") as run:
        state = {"model": torch.nn.Linear(1, 1), "ema": torch.nn.Linear(1, 1)}
        run.save(state, step=7, metrics={"fid": 12.5})
    connection = {"TENSORKEEP_URL": served.url, "TENSORKEEP_TOKEN": served.token("manage")}
    with dashboard(tmp_path, **connection) as server:
        visit(page, server, "storage")
        press(page, "Send the backlog")
        expect(figure(page, "MLflow backlog")).to_have_text("empty")
        mlflow = MlflowClient(served.registry.mlflow_uri)
        assert mlflow.get_run(unmirrored.run("gan/faces").mlflow_run_id).data.metrics["fid"] == 12.5

        page.get_by_role("link", name="Checkpoint").click()
        press(page, "Promote")
        page.get_by_label("Alias", exact=True).fill("live")
        page.get_by_label("Builder (model)").fill("nets:build")
        page.get_by_role("combobox", name="Weights").click()
        page.get_by_role("option", name="ema").click()
        press(page, "Promote it")
        expect(page.get_by_text("is now models:/faces/1")).to_be_visible()
        assert "key=ema" in mlflow.get_model_version_by_alias("faces", "live").source

        page.get_by_role("link", name="faces@live").click()
        expect(row(page, "gan/faces@7").get_by_role("cell")).to_contain_text(
            ["1", "@live", "gan/faces@7", "12.5", "ema · nets:build"]
        )
        mlflow.delete_model_version("faces", "1")
        press(page, "Refresh")
        expect(page.get_by_text("No model version is known")).to_be_visible()
        assert "Traceback" not in server.log.read_text()


def test_a_lesser_token_previews_and_is_told_why_it_cannot_apply(served, unmirrored):
    train(unmirrored, "mine/r", [1, 2, 3])
    unmirrored.remove("mine/r@1")
    reader = served.client(scope="read", project="mine")
    app = draw(storage, reader, tab="policy", target="mine/", last="1")
    assert "Go to the trash 1 Freed once it is emptied 4 kB" in text(app)
    assert "Last scheduled pass" not in text(app)
    why = "This needs a token with the scope manage, and this dashboard's has read."
    assert (button(app, "Apply").disabled, button(app, "Apply").help) == (True, why)
    assert why in text(app)
    assert all(each.disabled for each in draw(checkpoint, served.client(scope="train")).button)

    app = draw(storage, served.client(scope="manage", project="mine"), tab="trash")
    assert [each.disabled for each in app.button] == [True, False]
    assert "A server never empties its trash" in text(app)
    button(app, "Undelete").click().run()
    assert steps(unmirrored, "mine/r") == [1, 2, 3]


def test_versions_are_listed_with_results_and_parents_while_mlflow_is_down(tmp_path):
    registry = tk.Registry(tmp_path / "registry", mlflow=False)
    base, gone = train(registry, "base", [1, 2])
    mean = registry.average([base, gone], run="soup")
    registry.record(mean, {"accuracy": 0.75})
    registry.remove(gone)
    registry.gc(empty_trash=True)
    registry.rename("base", "origin")
    with repo_of(registry).change() as tx:
        versions.confirm(tx, base.id, {(HOSTILE, "9"): versions.Details()})
        versions.confirm(tx, mean.id, {(HOSTILE, "10"): versions.Details(("live",), created=0.0)})
    down = tk.Registry(registry.url, mlflow=f"sqlite:///{tmp_path}/missing.db")
    said = text(draw(models, down))
    assert f"Versions 2 As MLflow said just now \n {HOSTILE} " in said.replace("\n \n", "\n")
    newer, older = (line for line in said.splitlines() if "default/" in line)
    assert newer.startswith(
        " 10 @live default/soup@2 0.75 – default/origin@1 default/base not available"
    )
    assert older == " 9 default/origin@1 – 1.5 – Refresh for details "
    assert "origin@1" not in text(draw(models, down, q="nothing like it"))
