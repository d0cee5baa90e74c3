import copy
import dataclasses
import random
from argparse import Namespace
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.states import assert_same, flip_a_bit, packs, saved


def fresh(seed):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    model = nn.Sequential(nn.Linear(8, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
        "random": tk.RandomState(),
        "losses": [],
    }


def train(registry, name, state, stop):
    with registry.start_run(name, resume=True) as run:
        last = run.restore(state)
        for step in range(last.step + 1 if last else 0, stop):
            batch = torch.randn(4, 8) * random.random() + np.random.randn()
            loss = state["model"](batch).square().mean()
            state["optimizer"].zero_grad()
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["scheduler"].step()
            state["losses"].append(loss.item())
            if step % 4 == 3:
                run.save(state, step=step)


def test_a_resumed_training_ends_bit_identical(any_registry):
    train(any_registry, "straight", fresh(0), 12)
    train(any_registry, "stopped", fresh(0), 6)
    train(any_registry, "stopped", fresh(99), 12)
    assert_same(any_registry.load("stopped@11"), any_registry.load("straight@11"))


def restored(registry, state, ref=None):
    with registry.start_run("run", resume=True) as run:
        return run.restore(state, ref)


def test_a_module_or_its_state_dict_is_filled_in_place(registry):
    model = nn.Linear(2, 2)
    saved(registry, {"model": model, "epoch": 3})
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    restored(registry, nn.DataParallel(a))
    restored(registry, {"model": b.state_dict()})
    assert_same([a.state_dict(), b.state_dict()], [model.state_dict()] * 2)


def test_plain_values_are_replaced_and_nested_objects_are_loaded(registry):
    def build(value):
        return {
            "nets": [nn.Linear(2, 2), {"deep": nn.Linear(2, 2), "n": value}],
            "alpha": nn.Parameter(torch.tensor(float(value))),
            "queue": torch.ones(value),
            "seen": dict.fromkeys(range(value)),
            "best": None if value == 1 else 0.5,
        }

    source, target = build(3), build(1)
    alpha = target["alpha"]
    saved(registry, source)
    restored(registry, target)
    assert target["alpha"] is alpha
    assert_same(registry.load(saved(registry, target, "copy")), registry.load("run"))


def test_an_entry_that_was_not_saved_is_an_error_and_nothing_changes(registry):
    saved(registry, {"model": fresh(0)["model"]})
    state = fresh(1)
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(tk.MismatchError, match=r"state\['optimizer'\].*was not saved"):
        restored(registry, state)
    assert_same(state["model"].state_dict(), before)


def test_a_damaged_latest_names_the_newest_usable_one(registry):
    train(registry, "run", fresh(0), 12)
    latest = registry.get("run").id
    for path in packs(registry):
        if path.name.startswith(latest):
            flip_a_bit(path)
    state = fresh(1)
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(
        tk.CorruptError, match=r"run@11 is damaged.*newest usable one is default/run@7"
    ):
        restored(registry, state)
    assert_same(state["model"].state_dict(), before)
    assert restored(registry, state, "run@7").step == 7


def test_a_slimmed_checkpoint_restores_all_but_the_optimizer(registry):
    train(registry, "run", fresh(0), 12)
    registry.prune("run", keep=tk.Keep(last=3, optimizer_last=1))
    state = fresh(1)
    with pytest.raises(tk.MismatchError, match=r"slimmed.*newest usable one is default/run@11"):
        restored(registry, state, "run@3")
    del state["optimizer"]
    assert restored(registry, state, "run@3").step == 3
    assert len(state["losses"]) == 4
    assert list(registry.load("run@3")) == list(state)


@dataclasses.dataclass(frozen=True)
class Training:
    model: object
    epoch: int


@pytest.mark.parametrize("holder", [Training, Namespace, lambda **parts: deque(parts.values())])
def test_a_model_is_loaded_wherever_save_finds_it(registry, holder):
    model, target = nn.Linear(2, 2), nn.Linear(2, 2)
    saved(registry, {"held": holder(model=model, epoch=3)})
    restored(registry, state := {"held": holder(model=target, epoch=0)})
    assert_same(target.state_dict(), model.state_dict())
    assert state["held"] == holder(model=target, epoch=3)


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_entries_that_share_memory_each_get_their_own_values(registry, form):
    model, best, target = (nn.Linear(2, 2) for _ in range(3))
    saved(registry, {"best": best, "model": model, "a": torch.ones(()), "b": torch.full((), 2.0)})
    state = {"best": target.state_dict(), "model": form(target)}
    restored(registry, state := state | dict.fromkeys("ab", torch.zeros(())))
    assert_same([target.state_dict(), state["best"]], [model.state_dict(), best.state_dict()])
    assert (state["a"], state["b"]) == (1, 2)


def test_a_state_dict_is_matched_as_its_module_would_be(registry):
    model, a, b = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2).double()
    saved(registry, {"model": nn.DataParallel(model), "epoch": 1})
    restored(registry, {"model": a.state_dict()})
    restored(registry, b.state_dict())
    assert_same([a.state_dict(), b.float().state_dict()], [model.state_dict()] * 2)
    for other in (nn.Linear(2, 3), nn.Linear(2, 2, bias=False)):
        with pytest.raises(tk.MismatchError):
            restored(registry, {"model": other.state_dict()})


def test_an_object_gets_its_tensors_on_the_devices_it_had_them(registry):
    class Average:
        def __init__(self, device):
            self.shadow = [torch.ones(2, device=device)]

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, state):
            self.shadow = state["shadow"]

    saved(registry, {"average": Average("cpu")})
    restored(registry, {"average": (average := Average("meta"))})
    assert average.shadow[0].is_meta


def test_running_stats_resume(registry):
    before, after = tk.Stats(), tk.Stats()
    before.update({"loss": 1}, n=torch.tensor(3))
    saved(registry, {"stats": before})
    restored(registry, {"stats": after})
    after.update({"loss": 5})
    assert_same([after["loss"].count, after["loss"].mean], [4, 2.0])
