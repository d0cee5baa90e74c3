import sys

import h5py
import numpy as np
import pytest

NETS = """
import os, time, torch
from pathlib import Path
from torch import nn

def build(config):
    print("building")
    with open("builds", "a") as file:
        file.write("x")
    return nn.Linear(1, config.classes)

def plain(classes=2):
    return nn.Linear(1, classes)

def broken():
    return 1 / 0

def threshold(model, device):
    return {"threshold": model.bias[0], "on_cpu": device.type == "cpu"}

def precision(model, device):
    return {"eps": torch.finfo(model(torch.ones(1, 1)).dtype).eps}

def wait():
    while not Path("go").exists():
        time.sleep(0.01)

def slow(config):
    model = build(config)
    model.register_forward_hook(lambda *_: wait() if model.bias[0] != 1 else None)
    return model

def gated(model, device):
    with open(f"seen-{os.getpid()}", "a") as file:
        print(int(model.bias[0]), file=file)
    wait()
    return {"done": 1}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with nets.py and data.h5: the numbers 0 to 9, of class 1 from 5 up."""
    (tmp_path / "nets.py").write_text(NETS)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["image"], file["label"] = np.arange(10.0)[:, None], np.arange(10) >= 5
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("nets", None)
