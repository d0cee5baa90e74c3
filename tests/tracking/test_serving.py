"""Versions with a key or a builder: what they download as, and MLflow's own load and server."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
import torch
import yaml
from mlflow.exceptions import MlflowException
from safetensors.torch import load, load_file
from torch import nn

import tensorkeep as tk
from tensorkeep.tracking import uris
from tests.server.serving import Server
from tests.support import eventually

SIGNATURE = tk.Signature(layout="BGR", size=2, scale=1 / 255, mean=[0.1, 0.2, 0.3], std=0.5)
MATRIX = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 12)
IMAGES = np.random.default_rng(0).integers(256, size=(3, 2, 2, 3), dtype=np.uint8)


def scores_of(images):
    planes = (images[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    return planes.transpose(0, 3, 1, 2).reshape(len(images), -1) @ MATRIX.T + [1, -1]


def linear(value):
    """Weights for which the output is `value` times the first input, plus the second."""
    return {"weight": torch.tensor([[float(value), 1.0]]), "bias": torch.zeros(1)}


def module(value):
    model = nn.Linear(2, 1)
    model.load_state_dict(linear(value))
    return model


def save(registry, name, state, signature=None, **config):
    config = {"shape": (2, 1)} | config
    with registry.start_run(name, config=config, signature=signature) as run:
        return run.save(state, step=1).result()


def downloaded(uri, folder):
    """The first weight of each weights file, and the names of the other files."""
    files = sorted(Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder))).iterdir())
    weights = [each for each in files if each.suffix == ".safetensors"]
    values = {each.stem: load_file(each)["weight"][0, 0].item() for each in weights}
    others = {each.name for each in files if each not in weights}
    return values, sorted(others - {"registered_model_meta"})  # An older MLflow adds that.


def first_weight(model):
    return model.predict(np.array([[1.0, 0.0]])).item()


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory, embedded_database):
    folder = tmp_path_factory.mktemp("serving")
    shutil.copy(embedded_database, folder)
    registry = tk.Registry(folder)
    weights = {"module.2.weight": torch.tensor(MATRIX), "module.2.bias": torch.tensor([1.0, -1.0])}
    state = {"model": {name: 0 * each for name, each in weights.items()}, "ema": weights}
    save(registry, "pets", state, SIGNATURE, channels=3)
    registry.promote("pets", "pets", alias="live", key="ema", model="served_nets:classifier")
    return registry


@pytest.fixture
def registry(mirrored, use_mlflow):
    use_mlflow(mirrored.mlflow_uri)
    return mirrored


@pytest.fixture(autouse=True)
def importers(tmp_path, monkeypatch):
    """Puts the builders in the working folder. Gives the processes that have imported them."""
    folder = tmp_path / "code"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("served_nets.py"), folder)
    (log := folder / "served_nets.log").touch()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda: list(map(int, log.read_text().split()))
    sys.modules.pop("served_nets", None)


def served(local, state, builder, signature=None, **config):
    checkpoint = save(local.registry, "r", state, signature, **config)
    local.service.promote(local.uri, checkpoint.id, "net", None, None, None, builder)
    return mlflow.pyfunc.load_model("models:/net/latest")


def test_a_loaded_version_preprocesses_every_form_of_input(registry):
    model = mlflow.pyfunc.load_model("models:/pets@live")
    forms = [
        IMAGES,
        IMAGES.tolist(),
        torch.tensor(IMAGES),
        {"image": IMAGES},
        [{"image": each} for each in IMAGES],
        pd.DataFrame({"image": list(IMAGES)}),
    ]
    for form in forms:
        np.testing.assert_allclose(model.predict(form), scores_of(IMAGES), atol=1e-5)

    colour = np.array([10, 100, 200])
    of_two_sizes = [np.broadcast_to(colour, (size, size + 1, 3)) for size in (5, 8)]
    expected = scores_of(np.broadcast_to(colour, (2, 2, 2, 3)))
    np.testing.assert_allclose(model.predict(of_two_sizes), expected, atol=1e-5)

    for form, message in [
        (IMAGES[0], "looks like one image"),
        ({"photo": IMAGES}, "no field 'image'.*photo"),
        ({"image": IMAGES, "label": [0, 1, 0]}, "keyword argument 'label'"),
        (["cat.png"], "only numbers"),
        ([None], "only numbers"),
        ([], "no samples"),
        (np.zeros((3, 12)), "needs an image"),
    ]:
        with pytest.raises(MlflowException, match=message):
            model.predict(form)


def test_mlflow_models_serve_answers_each_form_of_request(registry, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/pets@live"]
    command += ["--env-manager", "local", "--port", str(port)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For uvicorn.
    environment = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )

    def is_up():
        assert server.poll() is None, (tmp_path / "log").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/ping").ok

    def ask(body):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body)

    try:
        eventually(is_up, 240)
        images = IMAGES.tolist()
        records = [{"image": each} for each in images]
        for body in [
            {"inputs": images},
            {"inputs": {"image": images}},
            {"inputs": records},
            {"instances": images},
            {"instances": records},
            {"dataframe_records": records},
            {"dataframe_split": {"columns": ["image"], "data": [[each] for each in images]}},
        ]:
            reply = ask(body)
            assert reply.ok, reply.text
            np.testing.assert_allclose(reply.json()["predictions"], scores_of(IMAGES), atol=1e-5)
        refused = ask({"inputs": {"photo": images}})
        assert refused.status_code == 400
        assert "no field 'image'" in refused.json()["message"]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_downloaded_folder_loads_with_no_registry_and_holds_no_secret(local, tmp_path):
    signature = tk.Signature(scale=2)
    served(local, linear(3), "served_nets:linear", signature, api_key="hunter2", root=Path("a"))
    folder = tmp_path / "out"
    others = ["MLmodel", "builder_config.json", "config.yaml", "signature.json"]
    assert downloaded("models:/net/1", folder) == ({"model": 3}, others)
    shutil.rmtree(local.folder)

    config = {"shape": [2, 1], "api_key": "***", "root": "a"}
    assert yaml.safe_load((folder / "config.yaml").read_text()) == config
    assert tk.Signature.from_dict(json.loads((folder / "signature.json").read_text())) == signature
    assert not any(b"hunter2" in each.read_bytes() for each in folder.iterdir())
    model = mlflow.pyfunc.load_model(str(folder))
    assert first_weight(model) == 6
    assert model.get_raw_model().config == config | {"shape": (2, 1), "root": Path("a")}

    for options, message in [
        ({"model": "elsewhere:build"}, "No module elsewhere"),
        ({"model": "served_nets:Tied"}, "does not fit the model"),
        ({"device": "cuda:99"}, "Cannot use cuda:99"),
    ]:
        with pytest.raises(MlflowException, match=message):
            mlflow.pyfunc.load_model(str(folder), model_config=options)


def test_with_no_signature_numbers_and_tables_reach_the_model_as_they_are(local):
    model = served(local, linear(3), "served_nets:linear")
    table = pd.DataFrame({"b": [1, 2], "a": [0.5, 0.25]})
    for form in (table, table.to_numpy(), {"input": table.to_numpy()}, {"x": table.to_numpy()}):
        assert model.predict(form).tolist() == [[3.5], [6.25]]
    assert model.predict([[1, 2]]).tolist() == [[5]]


def test_a_wrapped_model_with_ties_takes_indices_and_keywords_and_gives_all_outputs(local):
    table = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], dtype=torch.bfloat16)
    model = served(local, {"state_dict": {"net.table.weight": table}}, "served_nets:tied")
    output = model.predict({"ids": [[2, 0]], "mask": [[True, False]]})
    assert {name: value.tolist() for name, value in output.items()} == {
        "logits": [[[17, 39, 61], [0, 0, 0]]],
        "hidden": [[[5, 6], [0, 0]]],
    }
    assert model.predict({"ids": [[1]]})["hidden"].tolist() == [[[3, 4]]]


def test_the_signature_chooses_among_the_outputs(local):
    model = served(local, linear(3), "served_nets:TwoHeads", tk.Signature(output="scores"))
    assert model.predict([[1, 2]]).tolist() == [[5]]


def test_several_models_download_as_a_file_each_inside_the_folder(local, tmp_path):
    gan = {"generator": module(1), "nets": {"critic": module(2)}, "rng": {"cpu": torch.arange(2)}}
    gan |= {"loss": nn.CrossEntropyLoss(torch.ones(2))}
    gan |= {"optimizer": torch.optim.SGD(gan["generator"].parameters())}
    odd = ["../../up", "/abs", "..", "", "A", "a", "nets.g", "MODEL", "é" * 300]
    states = [
        gan,
        {"model": linear(1), "teacher": module(2)},
        {name: linear(number) for number, name in enumerate(odd)} | {"nets": {"g": linear(9)}},
    ]
    stems = ["_up", "_abs", "_", "_-2", "A", "a-2", "nets_g", "MODEL-2", "é" * 50, "nets.g"]
    expected = [
        {"generator": 1, "nets.critic": 2},
        {"model": 1, "teacher": 2},
        {stem: number for number, stem in enumerate(stems)},
    ]
    for number, (state, files) in enumerate(zip(states, expected, strict=True), start=1):
        checkpoint = save(local.registry, f"r{number}", state)
        local.service.promote(local.uri, checkpoint.id, "net", None)
        folder = tmp_path / "out" / "deep" / str(number)
        assert downloaded(f"models:/net/{number}", folder) == (files, ["config.yaml"])
    assert len(list(tmp_path.rglob("*.safetensors"))) == sum(map(len, expected))
    logged = local.models()["r1-step-1"].model_uri
    assert downloaded(logged, tmp_path / "logged") == (expected[0], ["config.yaml"])
    with pytest.raises(MlflowException, match=r"Its files are generator\.safetensors"):
        downloaded("models:/net/1/model.safetensors", tmp_path / "one")


def test_a_file_that_was_logged_to_a_model_stays_and_needs_no_registry(local, tmp_path):
    save(local.registry, "r", linear(1))
    local.sync()
    model = local.models()["r-step-1"]
    (tmp_path / "config.yaml").write_text("mine")
    local.client.log_model_artifact(model.model_id, str(tmp_path / "config.yaml"))
    assert downloaded(model.model_uri, tmp_path / "out") == ({"model": 1}, ["config.yaml"])
    assert (tmp_path / "out/config.yaml").read_text() == "mine"
    shutil.rmtree(local.folder / "store")
    listed = local.client.list_logged_model_artifacts(model.model_id)
    assert [each.path for each in listed] == ["config.yaml", "model.safetensors"]


@pytest.mark.parametrize("key", ["a&model=os:x", "../%2E%2E/.%2e#?*", "é +"])
def test_any_key_survives_the_versions_uri(local, tmp_path, key):
    checkpoint = save(local.registry, "r", {"model": linear(1), key: linear(2)})
    local.service.promote(local.uri, checkpoint.id, "net", None, None, key)
    assert downloaded("models:/net/1", tmp_path / "out") == ({"model": 2}, ["config.yaml"])
    source = local.client.get_model_version("net", "1").source
    assert uris.pointer(source)[3:] == (key, None)
    one = source.replace("?", "/model.safetensors?")
    file = mlflow.artifacts.download_artifacts(one, dst_path=str(tmp_path / "one"))
    assert load_file(file)["weight"][0, 0] == 2


def test_what_could_not_be_loaded_is_refused_and_makes_no_version(registry):
    save(registry, "gan", {"g": module(1), "d": module(2)})
    save(registry, "extra", linear(1) | {"_extra_state": {"calls": 3}})
    for run, options, error, message in [
        ("gan", {"key": "gen"}, tk.NotFoundError, "no state dict under the key 'gen'.*'g', 'd'"),
        ("gan", {"model": "nets:build"}, tk.MismatchError, "several state dicts: 'g', 'd'"),
        ("gan", {"key": "g", "model": "nets.build"}, tk.InvalidInputError, "pkg.mod:function"),
        ("gan", {"key": "g", "model": "../n:build"}, tk.InvalidInputError, "pkg.mod:function"),
        ("gan", {"key": "g", "model": module(1)}, tk.InvalidInputError, "got a Linear"),
        ("extra", {"model": "nets:build"}, tk.InvalidInputError, "cannot hold its _extra_state"),
    ]:
        with pytest.raises(error, match=message):
            registry.promote(run, "refused", **options)
    assert mlflow.MlflowClient().search_registered_models("name = 'refused'") == []


def test_only_mlflows_load_runs_the_builder_and_a_server_keeps_to_the_key(
    registry, cli, importers, tmp_path, monkeypatch
):
    save(registry, "team/r", {"model": module(1), "ema": module(2)})
    # Every process could import it: this one, the server, and the server's MLflow worker.
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with Server(registry, tmp_path) as server:
        monkeypatch.setenv("TENSORKEEP_TOKEN", server.token("manage", "team"))
        chosen = ["--key", "ema", "--model", "served_nets:linear"]
        done = cli(server.url, "promote", "team/r", "team", "--alias", "live", *chosen)
        assert done.out == "team/r@1 (ema) is now models:/team/1 and models:/team@live\n"
        assert "'model', 'ema'" in cli(server.url, "promote", "team/r", "team", "--key", "x").err
        assert registry.promote("team/r", "team", model="served_nets:linear").key is None

        client, uri = tk.Registry(server.url), "models:/team@live"
        for each in (client, registry):
            each.load_into(model := module(0), uri)
            assert model.weight[0, 0] == each.weights(uri)["weight"][0, 0] == 2
            assert each.weights(uri, key="model")["weight"][0, 0] == 1
            assert load_file(each.export(uri, tmp_path / "w.safetensors"))["weight"][0, 0] == 2
        reply = server.http.get("/v1/weights", params={"ref": uri})
        assert load(reply.content)["weight"][0, 0] == 2
        assert reply.headers["Content-Location"].endswith("&key=ema")
        with pytest.raises(tk.NotFoundError, match="no checkpoint of the project team"):
            client.weights("models:/pets@live")
        assert client.promote(uri, "team-copy").key == "ema"
    assert downloaded(uri, tmp_path / "out")[0] == {"model": 2}
    assert importers() == []

    assert [first_weight(mlflow.pyfunc.load_model(f"models:/team/{n}")) for n in (1, 2)] == [2, 1]
    assert importers() == [os.getpid()]


def test_the_commands_speak_of_flags_and_eval_scores_the_versions_key(registry, cli):
    save(registry, "pair", {"g": module(1), "d": module(2)})
    builder = ["--model", "served_nets:linear"]
    assert "Choose one with --key" in cli(registry, "promote", "pair", "pair", *builder).err
    registry.promote("pair", "pair", key="d")
    done = cli(registry, "eval", "models:/pair/1", *builder, "--fn", "served_nets:score", "--json")
    assert list(json.loads(done.out)["metrics"].values()) == [2]


def test_average_and_diff_read_each_version_by_its_own_key(registry):
    save(registry, "twins", {"model": module(1), "ema": module(2), "swa": module(8)})
    ema, swa = (
        f"models:/twins/{registry.promote('twins', 'twins', key=key).version}"
        for key in ("ema", "swa")
    )

    def mean(refs, **options):
        return registry.weights(registry.average(refs, run="mean", **options))["weight"][0, 0]

    assert mean([ema, swa]) == 5
    assert mean([ema, "twins"]) == 1.5
    assert mean([ema, swa], key="model") == 1

    def changed(**options):
        return [t.name for t in registry.diff(ema, swa, **options).tensors if t.change != "same"]

    assert changed() == ["weight"]
    assert changed(key="model") == changed(whole=True) == []


def test_a_repeat_finds_its_version_after_a_rename_and_another_promotion(local):
    checkpoint = save(local.registry, "r", {"g": module(1), "d": module(2)})

    def promote(once, key, name="net"):
        return local.service.promote(local.uri, checkpoint.id, name, None, once, key)

    assert [promote("first", "g"), promote("second", "g")] == [1, 2]
    local.registry.rename("r", "new")
    assert [promote("first", "g"), promote("first", "d"), promote("second", "g", "b")] == [1, 3, 1]


def test_versions_serve_and_protect_through_renames_copies_and_a_rebuild(
    local, in_process, tmp_path, monkeypatch
):
    checkpoint = save(local.registry, "r", {"g": module(1), "d": module(2)})
    for key in "gd":
        local.service.promote(
            local.uri, checkpoint.id, "net", None, None, key, "served_nets:linear"
        )
    local.client.copy_model_version("models:/net/2", "copy")
    local.client.delete_model_version("net", "2")
    local.registry.copy(None, tk.Registry(tmp_path / "elsewhere", mlflow=False))
    local.registry.rename("r", "other/new")
    (local.folder / "catalog.db").unlink()
    tk.Registry(local.folder).rebuild()

    def outputs():
        return [first_weight(mlflow.pyfunc.load_model(f"models:/{n}/1")) for n in ("net", "copy")]

    rebuilt = in_process(local.folder)
    rebuilt.sync()
    assert outputs() == [1, 2]
    assert rebuilt.service.resolve(rebuilt.uri, "models:/copy/1") == (checkpoint.id, "d")
    assert rebuilt.registered(checkpoint) == {
        checkpoint.id: "registered in MLflow as copy/1, net/1"
    }

    for each in local.folder.glob("catalog.db*"):
        each.unlink()
    shutil.rmtree(local.folder / "store")
    with pytest.raises(MlflowException, match="TENSORKEEP_URL"):
        outputs()
    monkeypatch.setenv("TENSORKEEP_URL", str(tmp_path / "elsewhere"))
    assert outputs() == [1, 2]


def test_pruning_keeps_a_version_with_a_key_until_it_is_deleted(registry):
    with registry.start_run("pruned") as run:
        for step in (1, 2):
            run.save({"g": module(1), "d": module(2)}, step=step)
    registry.promote("pruned@1", "kept", key="g", model="served_nets:linear")
    assert registry.prune("pruned", keep=tk.Keep(last=1)).kept[0].reasons == (
        "registered in MLflow as kept/1",
    )
    mlflow.MlflowClient().delete_model_version("kept", "1")
    registry.prune("pruned", keep=tk.Keep(last=1))
    assert [each.step for each in registry.checkpoints("pruned")] == [2]
