"""Two Unix users share a setgid folder, each with umask 002."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import mlflow
import pytest

from tests.support import missing

ANN, BOB, GROUP = 60_001, 60_002, 60_000
FIRST = """
with registry.start_run("r", config={"lr": 1}) as run:
    run.save({"w": torch.zeros(2)}, step=1)
registry.sync()
"""
SECOND = """
with registry.start_run("r", config={"lr": 2}, keep=tk.Keep(last=1), resume=True) as run:
    run.restore({"w": torch.ones(2)})
    run.save({"w": torch.ones(2)}, step=2, metrics={"val": 0.5})
registry.promote("r", "net")
registry.gc(empty_trash=True)
assert registry.sync().left == 0
assert [each.step for each in registry.checkpoints("r")] == [2]
"""
LOCKED_OUT = """
registry.record("r", {"test": 1})
try:
    registry.sync()
except tk.UnavailableError as error:
    print(error)
"""


@pytest.fixture
def folder():
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        missing("acting as other users takes root and setpriv")
    # Not under tmp_path, which is closed to other users.
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, ANN, GROUP)
        Path(name).chmod(0o2770)
        yield Path(name)


def run_as(user, folder, script):
    # The capability lets them read a Python that lies in root's home. It allows no writing.
    command = ["setpriv", f"--reuid={user}", f"--regid={user}", f"--groups={GROUP}"]
    command += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    start = "import tensorkeep as tk\nregistry = tk.Registry('runs')\n"
    start += "import torch\n" if "torch" in script else ""
    command += [sys.executable, "-c", start + script]
    done = subprocess.run(command, cwd=folder, umask=0o002, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_second_goes_on_with_the_firsts_run_or_is_told_what_to_allow(folder):
    assert run_as(ANN, folder, FIRST) + run_as(BOB, folder, SECOND) == ""
    made = {path: path.stat() for path in folder.rglob("*")}
    assert {each.st_uid for each in made.values()} == {ANN, BOB}
    closed = [
        (path, stat.filemode(each.st_mode))
        for path, each in made.items()
        if each.st_gid != GROUP or each.st_mode & 0o060 != 0o060
    ]
    assert closed == []
    database = folder / "runs/mlflow.db"
    (remote,) = mlflow.MlflowClient(f"sqlite:///{database}").search_runs(["1"])
    assert (remote.data.params["config-2/lr"], remote.data.metrics) == ("2", {"val": 0.5})

    database.chmod(0o644)  # As earlier releases made it.
    said = run_as(BOB, folder, LOCKED_OUT)
    assert f"chmod g+w {database}" in said
    assert not any(raw in said for raw in ("SQL", "INSERT", "sqlite3", "sqlalche"))
