import math
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.evaluate.evaluator import score_checkpoint
from tests.server.serving import Server

DATA = ("--model", f"{__name__}:build", "--data", "scans.h5")
SIGNATURE = tk.Signature(labels=["air", "gland", "tumour"])


def build():
    return nn.Conv3d(1, 3, 1)


def cut_at(threshold):
    """Says class 1 from `threshold` up, and never class 2."""
    weight = torch.tensor([0.0, 1.0, 0.0]).reshape(3, 1, 1, 1, 1)
    return {"weight": weight, "bias": torch.tensor([float(threshold), 0.5, -1.0])}


@pytest.fixture(autouse=True)
def _scans(project):
    """Two volumes whose rows count to 9, of class 1 from 4 and from 6 up, and an empty one."""
    with h5py.File("scans.h5", "w") as file:
        for index, (depth, start) in enumerate([(2, 4), (3, 6), (2, 10)]):
            image = np.tile(np.arange(10, dtype="i2"), (depth, 5, 1))
            file.create_group(f"case_{index}").update(image=image, label=image >= start)


@pytest.fixture
def trained(registry):
    with registry.start_run("r", signature=SIGNATURE) as run:
        run.save(cut_at(4), step=1)
    return registry


def test_the_figures_are_shown_and_recorded_and_the_worst_samples_attached(trained, cli, tmp_path):
    lines = cli(trained, "eval", "r", *DATA).out.splitlines()
    assert [" ".join(line.split()) for line in lines if line] == [
        "default/r@1 eval/dice=0.9 eval/iou=0.8333",
        "class samples Dice IoU",
        "gland 2 0.9000 0.8333",
        "tumour 0 · ·",
        "Left out: 1 sample with no true foreground.",
        "Worst samples: 1 (Dice 0.800), 0 (Dice 1.000).",
    ]
    trained.copy("r", copy := tk.Registry(tmp_path / "copy", mlflow=False))
    for registry in (trained, copy):
        metrics = registry.get("r@best:eval/dice/1:max").metrics
        assert (metrics["eval/dice/1"], math.isnan(metrics["eval/dice/2"])) == (0.9, True)
        (evaluation,), (attached,) = registry.evaluations("r"), registry.attachments("r")
        assert (attached.name, attached.step, attached.samples) == ("eval/worst", 1, True)
        assert evaluation.details["attachment"] == attached.id
        worst, other = tk.Samples(registry.attachment_path(attached))
        assert (worst["index"], worst["dice"], other["index"]) == (1, 0.8, 0)
        assert (worst["image"].shape, other["image"].shape) == ((1, 3, 5, 10), (1, 2, 5, 10))
        assert worst["truth"][0, 0].tolist() == [0] * 6 + [1] * 4
        assert worst["prediction"][0, 0].tolist() == [0] * 4 + [1] * 6


def test_several_may_attach_at_once_and_the_training_keeps_its_run(registry):
    with registry.start_run("r") as run, ThreadPoolExecutor(4) as pool:
        saved = [run.save(cut_at(step), step=step).result() for step in range(4)]
        list(pool.map(lambda each: score_checkpoint(registry, each, build(), "scans.h5"), saved))
        run.save(cut_at(4), step=4).result()
        assert (registry.runs()[0].status, registry.get("r@latest").step) == ("running", 4)
    assert sorted(each.step for each in registry.attachments("r")) == [0, 1, 2, 3]


def test_a_watcher_leaves_the_best_and_with_samples_last_only_its_pictures(registry, cli):
    with registry.start_run("r") as run:
        for step, threshold in enumerate([1, 4, 2, 9]):
            run.save(cut_at(threshold), step=step)
    registry.set_policy("r", tk.Keep(last=1, best="eval/dice:max", samples_last=1))
    done = cli(registry, "eval", "r", "--watch", *DATA)
    assert (done.code, len(done.out.splitlines()), "samples_last" in done.err) == (0, 4, False)
    assert [each.step for each in registry.checkpoints("r")] == [1, 3]
    assert [each.step for each in registry.attachments("r")] == [1, 3]


def test_a_watcher_says_once_that_the_policy_leaves_the_pictures(trained, cli):
    with trained.start_run("r", resume=True) as run:
        run.save(cut_at(2), step=2)
    trained.set_policy("default/", tk.Keep(last=2))
    assert cli(trained, "eval", "r", "--watch", *DATA).err.count("samples_last=1") == 1


def test_over_http_only_the_pictures_need_a_train_token(trained, cli, tmp_path, monkeypatch):
    with Server(trained, tmp_path) as server:
        for scope, attached in (("train", True), ("evaluate", False)):
            monkeypatch.setenv("TENSORKEEP_TOKEN", server.token(scope=scope))
            done = cli(server.url, "eval", "r", *DATA, "--json")
            assert done.json["metrics"]["eval/dice"] == 0.9
            assert bool(trained.evaluations("r")[0].details["attachment"]) == attached
            assert ("--scope train" in done.err) != attached
            assert len(trained.attachments("r")) == 1
