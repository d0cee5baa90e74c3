"""The light distribution, in an environment that has torch and nothing else."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import h5py
import hdf5plugin
import numpy as np
import pytest

import tensorkeep as tk
from tests.environments import ROOT, Environment, run, with_what_it_requires
from tests.server.serving import Server
from tests.support import Finished

(TRAINING,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(
        tmp_path_factory.mktemp("skinny"), ROOT / "skinny", with_what_it_requires("torch")
    )


@pytest.fixture
def light(environment, tmp_path, monkeypatch):
    """Runs one of its programs in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def call(program, *arguments):
        own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [environment.bin / program, *map(str, arguments)]
        done = subprocess.run(command, env=own, capture_output=True, text=True)
        return Finished(done.returncode, done.stdout, done.stderr)

    return call


def test_it_is_light(environment):
    names, size = environment.added()
    print(f"{len(names)} packages, {size / 1e6:.0f} MB")
    assert "tensorkeep_skinny" in names
    assert not names & {"mlflow", "streamlit", "pandas", "scikit_learn", "matplotlib", "hdf5plugin"}
    assert len(names) <= 35
    assert size <= 250e6


def test_it_has_the_modules_version_and_bounds_of_the_full_one(environment, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    modules = [
        {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
        for wheel in (environment.wheel, *tmp_path.glob("*.whl"))
    ]
    assert modules[0] == modules[1]
    skinny, full = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT / "skinny", ROOT)
    )
    assert set(skinny["dependencies"]) < set(full["dependencies"])
    for name, needs in skinny["optional-dependencies"].items():
        assert needs == full["optional-dependencies"][name]
    for key in ("version", "requires-python", "scripts", "entry-points"):
        assert skinny[key] == full[key]


def test_its_runs_reach_mlflow_later_and_it_prunes_none_that_mlflow_may_hold(light, tmp_path):
    from mlflow import MlflowClient

    trained = light("python", "-c", TRAINING)
    assert (trained.code, trained.err) == (0, "")
    full = tk.Registry(tmp_path / ".tensorkeep")
    assert [each.step for each in full.checkpoints("detector")] == [300, 400, 500]
    assert full.run("detector").mlflow_run_id is None

    assert full.sync().left == 0
    mirrored = MlflowClient(full.mlflow_uri).get_run(full.run("detector").mlflow_run_id)
    assert (mirrored.info.status, mirrored.data.params) == ("FINISHED", {"lr": "0.01"})
    assert mirrored.data.metrics["loss"] == full.history("detector", "loss")[-1][1]

    full.promote("detector@300", "detector", alias="champion")
    resumed = light("python", "-c", TRAINING.replace("501", "1001").replace("last=3", "last=1"))
    assert resumed.code == 0
    assert "Install the full tensorkeep" in resumed.err
    steps = {each.step for each in full.checkpoints("detector")}
    assert {300, 400, 500, 1000} <= steps
    assert len(steps) <= 5  # And the best. What MLflow never heard of is pruned as ever.
    assert light("tensorkeep", "rm", "detector@400").code == 1
    assert light("tensorkeep", "gc", "--empty-trash").code == 0
    assert full.load("models:/detector@champion")["model"]["weight"].shape == (1, 4)


def test_it_trains_and_evaluates_through_a_server(light, registry, tmp_path, monkeypatch):
    inputs = np.float32([[1, 1, 1, 1], [-1, -1, -1, -1], [2, 0, 1, 0], [3, 1, 0, 0]])
    with h5py.File("val.h5", "w") as file:
        file["image"], file["label"] = inputs, [1, 0, 1, 0]
    (tmp_path / "nets.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 1)")
    with Server(registry, tmp_path) as server:
        monkeypatch.setenv("TENSORKEEP_URL", server.url)
        monkeypatch.setenv("TENSORKEEP_TOKEN", server.token("train", "default"))
        trained = light("python", "-c", TRAINING)
        scored = light(
            "tensorkeep", "eval", "detector", "--model", "nets:build", "--data", "val.h5", "--json"
        )
    assert (trained.code, trained.err, scored.code) == (0, "", 0), scored.err
    assert json.loads(scored.out)["metrics"]["eval/accuracy"] == 0.75
    assert registry.attempts("detector")[0].environment["versions"]["tensorkeep"] == "0.1.0"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["ui"], "The dashboard needs streamlit.*Install the full tensorkeep"),
        (["demo"], "The demo needs sklearn.*Install the full tensorkeep"),
        (["serve"], "The server needs .* `server` extra"),
        (["sync"], "needs mlflow .*Install the full tensorkeep"),
        (["promote", "run", "name"], "needs mlflow .*Install the full tensorkeep"),
        (["show", "models:/name@alias"], "needs mlflow .*Install the full tensorkeep"),
        (["schedule", "--cron", "0 3 * * *"], "pip install cronsim"),
        (["diff", "run@0", "run@1"], "bfloat16.*pip install ml_dtypes"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_command_says_what_to_install(light, unsent, arguments, remedy):
    done = light("tensorkeep", "--url", unsent, *arguments)
    assert done.code == 1
    assert re.search(remedy, " ".join(done.err.split())), done.err
    assert "Traceback" not in done.err


@pytest.fixture(scope="module")
def unsent(environment, tmp_path_factory):
    """A registry with the default mirror, which nothing has been sent to."""
    folder = tmp_path_factory.mktemp("unsent")
    script = f"""
import torch, tensorkeep as tk
with tk.Registry({str(folder)!r}).start_run("run") as run:
    for step in range(2):
        run.save({{"w": torch.randn(3).bfloat16()}}, step=step)
        run.log({{"loss": step}}, step=step)
"""
    run(environment.bin / "python", "-I", "-c", script)
    return folder


def test_a_call_says_what_to_install(light, unsent):
    with h5py.File("zstd.h5", "w") as file:
        file.create_dataset("image", data=np.zeros((4, 64)), **hdf5plugin.Zstd())
    script = f"""
import tensorkeep as tk
registry = tk.Registry({str(unsent)!r})
loss = registry.series("run", "loss")
for call in registry.table, lambda: loss.downsample(1), lambda: tk.Samples("zstd.h5")[0]:
    try:
        call()
    except tk.TensorkeepError as error:
        print(error)
"""
    said = light("python", "-c", script).out
    assert re.findall(r"pip install (\w+)", said) == ["pandas", "tsdownsample", "hdf5plugin"]
