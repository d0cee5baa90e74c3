"""What each revision's fixture holds. `python -m tests.compatibility.fixture` writes today's."""

import math
import os
import shutil
import socket
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from munch import Munch
from torch import nn

import tensorkeep as tk
from tensorkeep.catalog.tables import REVISION

CONFIG = {"lr": 1e-4, "sizes": (1, 2), 3: None}
KEEP = tk.Keep(last=9, best="loss:min")
LOSSES = [math.nan, 0.25, 0.5, math.inf]


def folder_of(revision):
    return Path(__file__).with_name("format-1" if revision == "0001" else f"revision-{revision}")


def model(step):
    """Its values are exact in float32, so that they do not depend on a library's version."""
    layer = nn.Linear(64, 64)
    layer.weight.data = (torch.arange(4096.0).view(64, 64) + step) / 4096
    layer.bias.data = torch.full((64,), float(step))
    return layer


def extras():
    image = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    return {
        "tensors": [
            image,
            image.bfloat16(),
            torch.eye(3).to_sparse(),
            torch.empty(0),
            torch.tensor(True),
        ],
        "torch": [
            torch.Size([2]),
            torch.float16,
            torch.device("cuda:3"),
            nn.Parameter(torch.ones(1)),
        ],
        "numpy": [np.arange(4, dtype=">i2"), np.float32(1.5)],
        "mappings": [{(1, 2): 3}, OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1])],
        "more": [Munch(a=1), Namespace(a=1), {1}, frozenset([2]), deque([1], 3), (1,), range(3)],
        "scalars": [None, 2**70, -math.inf, 1j, b"\0", bytearray(b"a"), "ü", Path("a/b")],
        "times": [datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2), timedelta(1)],
    }


def optimizer(step):
    return {"state": {0: {"moment": torch.full((8,), float(step))}}, "param_groups": [{"lr": 0.1}]}


def write(folder):
    registry = tk.Registry(folder, mlflow=False)
    with registry.start_run(
        "p/run", config=CONFIG, keep=KEEP, signature=tk.Signature(size=8)
    ) as run:
        for step, loss in enumerate(LOSSES):
            state = {"model": nn.DataParallel(model(step)), "optimizer": optimizer(step)}
            run.save(state | {"extras": extras()}, step=step, metrics={"loss": loss})
    registry.pin("p/run@1")
    registry.record("p/run@2", {"eval/accuracy": 0.75})
    registry.prune("p/run", keep=tk.Keep(last=9, optimizer_last=2))
    registry.gc(empty_trash=True)
    assert registry.compact().tensors == 2
    registry.remove("p/run@2")
    tidy(registry, folder)


def tidy(registry, folder):
    """What format 1 lacks: parents, other files, tags, a rename, and runs in and past the trash."""
    with registry.start_run("q/draft", tags={"stage": "draft"}) as run:
        run.restore(layer := model(0), "p/run@1")
        run.save(layer, step=0)
        run.attach(folder / "store/tensorkeep.json")
    registry.annotate(registry.rename("q/draft", "tuned"), note="ü")
    for name in ("q/freed", "q/trashed"):
        registry.average(["p/run@3"], run=name)
    registry.undelete("p/run@2")
    registry.remove_run("q/freed")
    registry.gc(empty_trash=True)
    registry.remove_run("q/trashed")
    registry.remove("p/run@2")


if __name__ == "__main__":
    os.environ |= {"LOGNAME": "user", "PATH": ""}
    with (
        mock.patch.object(socket, "gethostname", lambda: "host"),
        mock.patch.object(sys, "orig_argv", ["train.py"]),
        mock.patch("tensorkeep.settings.process_table", lambda: ""),
    ):
        shutil.rmtree(folder_of(REVISION), ignore_errors=True)
        write(folder_of(REVISION))
