"""A watcher fails a checkpoint only for the checkpoint's own fault."""

import sys

import pytest
import torch

import tensorkeep as tk
from tests.evaluate.thresholds import cut_at
from tests.faults import disk

SCORING = """
import os, signal, torch

calls = []

class Dying(list):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)

def throw(error):
    raise error

def wrapped():
    try:
        raise MemoryError
    except MemoryError as error:
        raise ValueError("no batch") from error

def score(model, device):
    calls.append(step := float(model.bias[0]))
    if {when}:
        {fault}
    return {{"acc": step}}
"""
MACHINE = {
    "a device out of memory": "throw(torch.OutOfMemoryError('Tried to allocate 2 GiB'))",
    "a device fault": "throw(RuntimeError('CUDA error: an illegal memory access'))",
    "the host out of memory": "torch.empty(2**60, dtype=torch.uint8)",
    "an error that wraps one": "wrapped()",
    "data that is gone": "open('unmounted/val.h5')",
    "a dead worker": "list(torch.utils.data.DataLoader(Dying([0]), num_workers=1))",
}


@pytest.fixture
def watch(registry, cli, project, monkeypatch):
    """Saves steps 1 to 4 under a policy that keeps the last and the best."""
    with registry.start_run("r", config={"classes": 2}) as run:
        for step in (1, 2, 3, 4):
            run.save(cut_at(step), step=step)
    registry.set_policy("r", tk.Keep(last=1, best="acc:max"))

    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(when="False", fault="pass", model="nets:build"):
        (project / "scoring.py").write_text(SCORING.format(when=when, fault=fault))
        done = cli(registry, "eval", "r", "--watch", "--model", model, "--fn", "scoring:score")
        del sys.modules["scoring"]
        return done

    return run


def outcomes(registry):
    return {c.step: [e.status for e in registry.evaluations(c)] for c in registry.checkpoints("r")}


@pytest.mark.parametrize("fault", MACHINE.values(), ids=MACHINE)
def test_a_fault_of_the_machine_stops_the_watcher_and_fails_none(registry, watch, fault):
    done = watch("step == 2", fault)
    assert (done.code, "The watcher has stopped" in done.err) == (1, True)
    assert outcomes(registry) == {1: ["done"], 2: [], 3: [], 4: []}


def test_so_does_any_error_that_lasts_and_the_next_watcher_scores_the_rest(registry, watch):
    assert watch("len(calls) > 1", "throw(KeyError('a device of a new kind'))").code == 1
    assert outcomes(registry) == {1: ["done"], 2: [], 3: [], 4: []}
    assert "scored 3 checkpoints." in watch().err
    assert outcomes(registry) == {4: ["done"]}


def test_an_error_that_passes_fails_none(registry, watch):
    done = watch("len(calls) == 2", "throw(RuntimeError('a busy service'))")
    assert (done.code, "scored 4 checkpoints." in done.err) == (0, True)


def test_an_error_that_only_one_checkpoint_causes_fails_it(registry, watch):
    done = watch("step == 4", "throw(RuntimeError('probabilities hold nan'))")
    assert (done.code, outcomes(registry)) == (1, {3: ["done"], 4: ["failed"]})


def test_a_model_that_fits_no_checkpoint_fails_none(registry, watch, project):
    with (project / "nets.py").open("a") as file:
        file.write("\ndef other():\n    return nn.Linear(3, 3)\n")
    assert watch(model="nets:other").code == 1
    assert outcomes(registry) == {1: [], 2: [], 3: [], 4: []}


def test_a_store_whose_packs_are_away_fails_none(registry, watch, tmp_path):
    (disk.root(registry) / "packs").rename(tmp_path / "away")
    assert watch().code == 1
    assert outcomes(registry) == {1: [], 2: [], 3: [], 4: []}


def test_one_damaged_checkpoint_fails(registry, watch):
    disk.flip(disk.manifest_file(registry, registry.get("r@4")), 100)
    assert (watch().code, outcomes(registry)) == (1, {3: ["done"], 4: ["failed"]})


def test_the_watcher_follows_a_run_that_is_resumed_with_another_model(registry, watch):
    with registry.start_run("r", config={"classes": 3}, resume=True) as run:
        run.save({"weight": torch.ones(3, 1), "bias": torch.full([3], 5.0)}, step=5)
    assert (watch().code, outcomes(registry)) == (0, {5: ["done"]})
