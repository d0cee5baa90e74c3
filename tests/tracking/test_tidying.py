"""Tags, notes, renames, removed runs and parents in MLflow. The tests share one registry."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import mlflow
import pytest
import torch
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from safetensors.torch import load_file

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import outbox
from tests.states import saved
from tests.support import eventually, repo_of
from tests.tracking.conftest import InProcess
from tests.tracking.test_mlflow_2 import server as mlflow_2  # noqa: F401

NOTE = "mlflow.note.content"


@pytest.fixture(scope="module")
def _shared(tmp_path_factory, embedded_database):
    folder = tmp_path_factory.mktemp("tidying")
    shutil.copy(embedded_database, folder)
    mirrored = InProcess(folder, mlflow.MlflowClient)
    # Its registry then asks MLflow before a removal, though it sends nothing by itself.
    backend_of(tk.Registry(folder, mlflow=mirrored.uri)).admin.initialize()
    return mirrored


@pytest.fixture
def shared(_shared, use_mlflow):
    use_mlflow(_shared.uri)
    yield _shared
    _shared.sync()
    assert _shared.registry.trashed_runs() == []
    assert repo_of(_shared.registry).query(outbox.size) == 0


def weights(value):
    return {"w": torch.full((2,), float(value))}


def trained(mirrored, name, value=1, **options):
    """Returns the id of its MLflow run."""
    with mirrored.registry.start_run(name, **options) as run:
        run.save(weights(value), step=1, metrics={"loss": value})
    mirrored.sync()
    return mirrored.registry.run(name).mlflow_run_id


def tags(mirrored, run_id):
    return mirrored.client.get_run(run_id).data.tags


def stage(mirrored, run_id):
    return mirrored.client.get_run(run_id).info.lifecycle_stage


def discard(mirrored, name):
    mirrored.registry.remove_run(name)
    assert mirrored.registry.gc(empty_trash=True).runs == 1


@contextmanager
def outage(mirrored):
    away = (mirrored.folder / "mlflow.db").rename(mirrored.folder / "away.db")
    try:
        yield
    finally:
        away.rename(mirrored.folder / "mlflow.db")


def test_tags_and_the_note_are_set_changed_and_removed(shared):
    run_id = trained(shared, "tags/r", tags={"stage": "draft", "owner": "ana", "fold": 3})
    assert tags(shared, run_id).items() >= {("stage", "draft"), ("owner", "ana"), ("fold", "3")}
    shared.client.set_tag(run_id, "theirs", "stays")
    shared.client.update_run(run_id, name="named in MLflow")

    shared.registry.annotate("tags/r", tags={"stage": "best", "owner": None}, note="Night.\n夜")
    shared.sync()
    now = tags(shared, run_id)
    assert (now["stage"], now["fold"], now[NOTE]) == ("best", "3", "Night.\n夜")
    assert (now["theirs"], now["mlflow.runName"]) == ("stays", "named in MLflow")
    assert "owner" not in now

    shared.registry.annotate("tags/r", note="")
    shared.sync()
    assert NOTE not in tags(shared, run_id)


def test_tags_that_mlflow_would_refuse_arrive_and_go_under_look_alikes(shared):
    names = ["mAP@0.5", "mAP#0.5", "../up", "a//b", "/", ".", "é" * 250, "!" * 250, " a ", "it's"]
    names += [f"many/{number}" for number in range(120)]
    odd = {name: f"odd {number}" for number, name in enumerate(names)}
    run_id = trained(shared, "odd/r")
    before = tags(shared, run_id)
    shared.registry.annotate("odd/r", tags=odd | {"long": "x" * 5000}, note="n" * 100_000)
    shared.sync()
    now = tags(shared, run_id)
    assert set(now.values()) >= {*odd.values(), "x" * 5000}
    assert (now["mAP_0.5-b4a73ec0"], now[NOTE]) == ("odd 0", "n" * 5999 + "…")

    shared.registry.annotate("odd/r", tags=dict.fromkeys([*odd, "long"]), note="")
    shared.sync()
    assert tags(shared, run_id) == before


def test_a_run_moved_to_another_project_keeps_its_mlflow_run_and_its_versions(shared, tmp_path):
    registry, run_id = shared.registry, trained(shared, "from/old", 7)
    shared.service.promote(shared.uri, registry.get("from/old").id, "moved", "champion")
    logged = shared.models("from")["old-step-1"].model_uri
    registry.rename("from/old", "to/new")
    assert trained(shared, "from/old", 8) != run_id

    remote = shared.client.get_run(run_id)
    assert (remote.info.run_name, remote.data.tags["tensorkeep.ref"]) == ("new", "to/new")
    assert str(registry.get("models:/moved@champion")) == "to/new@1"
    for number, uri in enumerate(["models:/moved@champion", logged]):
        folder = mlflow.artifacts.download_artifacts(uri, dst_path=tmp_path / str(number))
        assert load_file(f"{folder}/model.safetensors")["w"].tolist() == [7, 7]

    assert trained(shared, "to/new", 9, resume=True) == run_id
    assert shared.models("from")["new-step-1"].source_run_id == run_id


def test_a_new_run_under_the_old_name_gets_its_own_even_if_it_is_sent_first(shared):
    registry, first = shared.registry, trained(shared, "again/r", 1)
    with outage(shared):
        registry.rename("again/r", "earlier")
        saved(registry, weights(2), "again/r", metrics={"loss": 2})
        with pytest.raises(tk.UnavailableError):
            shared.sync()
    shared.service.finish(shared.uri, repo_of(registry).query(outbox.waiting_runs)[-1])
    shared.sync()
    found = {run.info.run_name: run for run in shared.runs("again")}
    assert {name: run.data.metrics["loss"] for name, run in found.items()} == {"earlier": 1, "r": 2}
    assert found["earlier"].info.run_id == first


def test_a_rebuilt_catalog_finds_the_mlflow_runs_of_renamed_and_removed_runs(local, in_process):
    registry = local.registry
    names = {"a/one": "a/renamed", "a/two": "b/moved", "a/three": "c/unheard", "a/four": "a/four"}
    ids = {new: trained(local, old) for old, new in names.items()}
    for old in ("a/one", "a/two"):
        registry.rename(old, names[old])
    ids["a/one"] = trained(local, "a/one")
    registry.remove_run("a/four")
    local.sync()
    registry.rename("a/three", "c/unheard")
    saved(registry, weights(3), "a/three", step=3)
    models = {each.model_id for each in local.client.search_logged_models(["1"])}

    copy = shutil.copytree(local.folder, local.folder.with_name("copy"))
    for each in copy.glob("catalog.db*"):
        each.unlink()
    tk.Registry(copy, mlflow=False).rebuild()
    rebuilt = in_process(copy)
    for run_id in reversed(repo_of(rebuilt.registry).query(outbox.waiting_runs)):
        rebuilt.service.finish(rebuilt.uri, run_id)
    ids["a/three"] = rebuilt.registry.run("a/three").mlflow_run_id
    assert stage(rebuilt, ids["a/four"]) == "deleted"
    rebuilt.registry.undelete_run("a/four")
    rebuilt.sync()
    assert {run.ref: run.mlflow_run_id for run in rebuilt.registry.runs()} == ids
    assert {run.data.tags["tensorkeep.ref"]: run.info.run_id for run in rebuilt.runs("a")} == ids
    now = rebuilt.client.search_logged_models(["1"])
    assert [each.name for each in now if each.model_id not in models] == ["three-step-3"]


def test_a_removed_run_is_deleted_in_mlflow_and_an_undeleted_one_goes_on_there(shared):
    run_id = trained(shared, "back/r")
    shared.registry.remove_run("back/r")
    shared.sync()
    assert stage(shared, run_id) == "deleted"
    shared.registry.undelete_run("back/r")
    assert trained(shared, "back/r", 2, resume=True) == run_id
    assert stage(shared, run_id) == "active"
    assert "tensorkeep.removed" not in tags(shared, run_id)


def test_undelete_does_not_restore_what_someone_deleted_in_mlflow(shared):
    run_id = trained(shared, "theirs/r")
    shared.client.delete_run(run_id)
    shared.registry.remove_run("theirs/r")
    shared.registry.undelete_run("theirs/r")
    shared.sync()
    assert stage(shared, run_id) == "deleted"


def test_a_run_is_not_removed_while_it_is_registered_or_mlflow_cannot_tell(shared):
    trained(shared, "held/r")
    with outage(shared), pytest.raises(tk.ConflictError, match="MLflow"):
        shared.registry.remove_run("held/r")
    mlflow.register_model(shared.models("held")["r-step-1"].model_uri, "held")
    with pytest.raises(tk.ConflictError, match="registered in MLflow as held/1"):
        shared.registry.remove_run("held/r")
    shared.client.delete_model_version("held", "1")
    discard(shared, "held/r")


def test_a_version_made_while_its_run_is_in_the_trash_brings_the_run_back(shared):
    run_id = trained(shared, "late/r")
    source = shared.models("late")["r-step-1"].tags["tensorkeep.uri"]
    shared.registry.remove_run("late/r")
    shared.sync()
    shared.client.create_registered_model("late")
    shared.client.create_model_version("late", source)
    assert shared.registry.gc(empty_trash=True).runs == 0
    shared.sync()
    assert (stage(shared, run_id), shared.registry.run("late/r").checkpoints) == ("active", 1)


def test_a_callers_own_mlflow_run_is_only_tagged(shared):
    with mlflow.start_run(run_name="mine") as own:
        assert trained(shared, "lent/r", tags={"stage": "draft"}) == own.info.run_id
    run_id = own.info.run_id
    shared.registry.rename("lent/r", "new")
    shared.registry.remove_run("lent/new")
    shared.sync()
    now = tags(shared, run_id)
    assert (now["mlflow.runName"], now["tensorkeep.ref"]) == ("mine", "lent/new")
    assert (now["stage"], now["tensorkeep.removed"]) == ("draft", "true")
    shared.registry.undelete_run("lent/new")
    shared.sync()
    assert "tensorkeep.removed" not in tags(shared, run_id)
    discard(shared, "lent/new")
    shared.sync()
    assert (stage(shared, run_id), tags(shared, run_id)["tensorkeep.removed"]) == ("active", "true")


@pytest.mark.parametrize("heard", [False, True])
def test_a_freed_run_leaves_no_logged_model_and_its_name_to_a_new_mlflow_run(shared, heard):
    name = f"freed-{heard}/r"
    run_id = trained(shared, name)
    shared.registry.remove_run(name)
    if heard:
        shared.sync()
    report = shared.registry.gc(empty_trash=True)
    assert (report.emptied, report.runs) == (1, 1)
    shared.sync()
    assert (stage(shared, run_id), shared.models(f"freed-{heard}")) == ("deleted", {})
    assert trained(shared, name) != run_id


def test_a_name_is_not_given_the_mlflow_run_that_the_account_could_not_delete(shared, monkeypatch):
    def refuse(*_):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    monkeypatch.setattr(mlflow.MlflowClient, "delete_run", refuse)
    run_id = trained(shared, "denied/r")
    discard(shared, "denied/r")
    shared.sync()
    assert (stage(shared, run_id), tags(shared, run_id)["tensorkeep.removed"]) == ("active", "true")
    assert trained(shared, "denied/r") != run_id


def test_a_run_that_is_freed_during_an_outage_leaves_one_message(shared):
    registry, run_id = shared.registry, trained(shared, "down/r")
    registry.remove("down/r@1")
    registry.gc(empty_trash=True)
    with outage(shared):
        saved(registry, weights(2), "down/unheard")
        with registry.start_run("down/r", resume=True) as run:
            run.save(weights(2), step=2, metrics={"loss": 2})
        for name in ("down/unheard", "down/r"):
            discard(shared, name)
        with repo_of(registry).read() as tx:
            (freed,) = outbox.waiting_runs(tx)
            assert [each.kind for each in outbox.next_messages(tx, freed, 9)] == ["gone"]
            assert outbox.size(tx) == 1
        saved(registry, weights(3), "down/r", step=3)
    shared.service.finish(shared.uri, repo_of(registry).query(outbox.waiting_runs)[-1])
    shared.sync()
    (new,) = shared.runs("down")
    assert (stage(shared, run_id), list(shared.models("down"))) == ("deleted", ["r-step-3"])
    assert new.info.run_id == registry.run("down/r").mlflow_run_id != run_id


def test_checkpoints_that_mlflow_knows_keep_their_run_in_the_trash_during_an_outage(shared):
    trained(shared, "waits/r")
    shared.registry.remove_run("waits/r")
    with outage(shared):
        assert shared.registry.gc(empty_trash=True).runs == 0
    assert shared.registry.gc(empty_trash=True).runs == 1


def test_parents_are_tagged_on_the_run_the_logged_model_and_the_version(shared):
    registry, base = shared.registry, trained(shared, "kin/base")
    model = torch.nn.ParameterDict(weights(0))
    with registry.start_run("kin/tuned") as run:
        run.restore(model, "kin/base")
        run.save(model, step=2)
    first, second = registry.get("kin/base"), registry.get("kin/tuned")
    mean = registry.average([first, second], run="kin/soup")
    shared.sync()
    for child, parents in ((second, [first.ref]), (mean, [first.ref, second.ref])):
        number = shared.service.promote(shared.uri, child.id, "kin", None)
        for found in (
            tags(shared, registry.run(f"kin/{child.run}").mlflow_run_id),
            shared.models("kin")[f"{child.run}-step-2"].tags,
            shared.client.get_model_version("kin", number).tags,
        ):
            assert json.loads(found["tensorkeep.parents"]) == parents
    assert "tensorkeep.parents" not in tags(shared, base)


def test_each_command_reaches_mlflow_without_a_sync(local, cli):
    run_id = trained(local, "r")
    # While it lives, the commands share its worker, which takes seconds to start.
    registry = tk.Registry(local.folder, mlflow=local.uri)
    backend_of(registry).admin.initialize()
    registry.sync()

    def arrives(command, check):
        assert cli(registry, *command.split()).code == 0
        eventually(lambda: repo_of(registry).query(outbox.size) == 0)
        assert check(), command

    arrives("annotate r --note good", lambda: tags(local, run_id)[NOTE] == "good")
    arrives("rename r new", lambda: tags(local, run_id)["mlflow.runName"] == "new")
    arrives("average new --run soup/mean", lambda: local.models("soup"))
    arrives("rm --run new --yes", lambda: stage(local, run_id) == "deleted")
    arrives("undelete --run new", lambda: stage(local, run_id) == "active")

    local.registry.remove_run("new")
    command = [sys.executable, "-m", "tensorkeep", "--url", local.folder, "gc", "--empty-trash"]
    subprocess.run(command, check=True)
    assert (stage(local, run_id), local.models()) == ("deleted", {})


def test_mlflow_2_hears_of_it_all(mlflow_2, tmp_path):  # noqa: F811
    registry = tk.Registry(tmp_path / "runs", mlflow=mlflow_2.uri)
    client = mlflow.MlflowClient(mlflow_2.uri)

    def remote(run_id):
        assert registry.sync().left == 0
        return client.get_run(run_id)

    with registry.start_run("r", tags={"mAP@0.5": "high", "a:b": "c", "owner": "ana"}) as run:
        run.save(weights(1), step=1)
    run_id = registry.run("r").mlflow_run_id
    registry.annotate("r", tags={"owner": None}, note="n" * 9000)
    registry.rename("r", "p/new")
    now = remote(run_id).data.tags
    assert (now["mAP_0.5-b4a73ec0"], now["mlflow.runName"], len(now[NOTE])) == ("high", "new", 6000)
    assert "owner" not in now
    mean = registry.average(["p/new"], run="soup")
    registry.promote(mean, "net")
    for found in (
        remote(registry.run("soup").mlflow_run_id).data,
        client.get_model_version("net", 1),
    ):
        assert json.loads(found.tags["tensorkeep.parents"]) == list(mean.parents)

    registry.remove_run("p/new")
    assert remote(run_id).info.lifecycle_stage == "deleted"
    registry.undelete_run("p/new")
    assert remote(run_id).info.lifecycle_stage == "active"
    registry.remove_run("p/new")
    assert registry.gc(empty_trash=True).runs == 1
    assert remote(run_id).info.lifecycle_stage == "deleted"
