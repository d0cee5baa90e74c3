import math
import os
import subprocess
import sys
from pathlib import Path

import h5py
import torch

import tensorkeep as tk
from tests.server.serving import Server


def test_an_old_client_reads_and_evaluates_through_this_server(old_source, registry, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["label"] = [6, 7]
    with registry.start_run("p/run", config={"sizes": (1, 2)}, keep=tk.Keep(last=9)) as run:
        for step, loss in enumerate([0.5, 0.25, math.inf]):
            state = {"model": {"module.weight": torch.tensor([[step, 0.5]])}, "epoch": step}
            run.save(state, step=step, metrics={"loss": loss})
        run.attach_samples(tmp_path / "data.h5")
        run.close("interrupted")  # A status that the old client has never heard of.
    registry.pin("p/run@1")
    registry.remove("p/run@0")

    with Server(registry, tmp_path) as server:
        environment = {"TENSORKEEP_URL": server.url, "TENSORKEEP_TOKEN": server.secret}
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("old_client.py"), old_source],
            env=os.environ | environment | {"PYTHONPATH": str(old_source)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert [each.metrics for each in registry.checkpoints("p/run")] == [
        {"loss": 0.25, "gap": -math.inf, "sum": 1.5},
        {"loss": math.inf, "sum": 2.5},
    ]
