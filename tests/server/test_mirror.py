"""The server writes to MLflow under its own account, for clients that may not."""

import mlflow
import pytest

import tensorkeep as tk
from tests.server.serving import Server
from tests.states import fresh, saved


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    with Server(tk.Registry(folder / "registry"), folder) as running:
        yield running


def test_a_projects_token_promotes_only_to_its_own_models(server):
    for name in ("ours/r", "theirs/r"):
        saved(server.client(scope="train"), {"w": fresh()}, name)
    ours, whole = (server.client(scope="manage", project=each) for each in ("ours", None))
    whole.promote("theirs/r", "taken", alias="live")
    whole.promote("theirs/r", "mixed", alias="live")
    whole.promote("ours/r", "mixed")
    for name, alias in ("taken", None), ("mixed", "live"):
        with pytest.raises(tk.InvalidInputError, match="is not that project's"):
            ours.promote("ours/r", name, alias=alias)
        assert whole.get(f"models:/{name}@live").project == "theirs"
    assert [ours.promote("ours/r", "net", alias="live").version for _ in range(2)] == [1, 2]
    with pytest.raises(tk.ConflictError, match="net"):
        ours.remove("models:/net@live")


@pytest.mark.parametrize("project", [None, "lent"])
def test_the_trainers_mlflow_run_is_continued_only_for_a_token_of_the_whole_registry(
    server, monkeypatch, caplog, project
):
    whole, name = server.client(scope="manage"), f"lent/r-{project}"
    whole.sync()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.registry.mlflow_uri)
    with mlflow.start_run(experiment_id="0") as active:
        saved(server.client(scope="train", project=project), {"w": fresh()}, name)
    whole.sync()
    assert (whole.run(name).mlflow_run_id == active.info.run_id) == (project is None)
    assert ("The active MLflow run is not used" in caplog.text) == (project is not None)
