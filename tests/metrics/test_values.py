"""Nested dicts and vectors as metrics."""

import enum
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from munch import DefaultMunch, Munch
from omegaconf import OmegaConf

import tensorkeep as tk


def counted(metrics):
    stats = tk.Stats()
    stats.update(metrics)
    return {name: summary.last for name, summary in stats.items()}


def test_log_save_and_record_flatten_alike_and_keep_the_values_of_that_moment(registry):
    dice, sizes = torch.tensor([0.5, 0.25]), [3.0]
    with registry.start_run("r") as run:
        run.log({"val": {"dice": dice, "sizes": sizes}}, step=1)
        dice *= 2
        sizes[0] = 4.0
        run.save({"w": torch.ones(1)}, step=2, metrics={"val": {"dice": dice}})
        dice.zero_()
    registry.record("r", {"test": {7: np.array([2, 3])}})
    assert registry.history("r", "val/dice/1") == [(1, 0.25), (2, 0.5)]
    assert registry.history("r", "val/sizes/0") == [(1, 3)]
    expected = {"val/dice/0": 1, "val/dice/1": 0.5, "test/7/0": 2, "test/7/1": 3}
    assert registry.get("r@best:val/dice/1:max").metrics == expected


@pytest.mark.parametrize(
    "vector",
    [
        (0.5, 2),
        [torch.tensor(0.5), np.int8(2)],
        np.array([[0.5], [2]], "f2"),
        torch.tensor([[[0.5, 2]]], dtype=torch.bfloat16, requires_grad=True),
        torch.tensor([0.5, 1, 2])[::2],
        OmegaConf.create([0.5, 2]),
    ],
)
def test_a_vector_gives_a_metric_for_each_place(vector):
    assert counted({"v": vector}) == {"v/0": 0.5, "v/1": 2}


def test_one_element_is_a_scalar_unless_it_is_in_a_list_and_nothing_is_nothing():
    metrics = {"t": torch.ones(1, 1), "a": np.ones(1), "l": [1]}
    empty = {"e": [], "f": torch.ones(0, 3), "g": {}}
    assert counted(metrics | empty) == {"t": 1, "a": 1, "l/0": 1}


@pytest.mark.parametrize(
    "kind", [Munch, OmegaConf.create, lambda d: defaultdict(list, d), lambda d: DefaultMunch(1, d)]
)
def test_any_mapping_nests_whatever_its_keys_are_called(kind):
    nested = kind({"item": 1, "shape": [2, 3]})
    assert counted({"m": nested}) == {"m/item": 1, "m/shape/0": 2, "m/shape/1": 3}


def test_nested_keys_may_be_numbers():
    organ = enum.Enum("Organ", {"LIVER": "liver"}, type=str).LIVER
    keys = [3, np.int64(4), torch.tensor(5), np.float64(0.75), organ]
    assert [*counted({"d": dict.fromkeys(keys, 1)})] == ["d/3", "d/4", "d/5", "d/0.75", "d/liver"]


def test_a_thousand_values_fit():
    assert counted({"v": torch.arange(1000)}) == {f"v/{n}": n for n in range(1000)}


CYCLE = {}
CYCLE["self"] = CYCLE


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"v": torch.ones(1001)}, "may have 1,000 values"),
        ({"v": [0.0] * 1001}, "may have 1,000 values"),
        ({"v": {"m": np.ones((2, 3))}}, r"'v/m' .* \(2, 3\), not a vector"),
        ({"v": [[1, 2], [3, 4]]}, "flat list"),
        ({"v": [1, None]}, "real number"),
        ({"v": b"12"}, "real number"),
        ({"v": {1, 2}}, "real number"),
        ({"v": torch.ones(2, dtype=torch.cfloat)}, "real number"),
        ({"v": torch.ones(2, device="meta")}, "real number"),
        ({"v": {None: 1}}, "has the key None"),
        ({"v": {"": 1}}, "has the key ''"),
        ({"v" * 499: [1, 2]}, "1 to 500 characters"),
        ({"a/b": 1.0, "a": {"b": 2.0}}, "both be named 'a/b'"),
        ({"a": [1, 2], "a/1": 2.0}, "both be named 'a/1'"),
        ({"a": {1: 1, "1": 2}}, "both be named 'a/1'"),
        (CYCLE, "contains itself"),
    ],
)
def test_what_cannot_be_flattened_is_refused_whole(metrics, message):
    stats = tk.Stats()
    with pytest.raises(tk.InvalidInputError, match=message):
        stats.update({"good": 1.0} | metrics)
    assert not stats


def test_a_vector_on_a_gpu_is_one_copy_and_one_event_and_no_wait(monkeypatch):
    """A stand-in for CUDA, which shows the calls that are made and nothing about a real device."""
    calls = []

    class OnGpu(torch.Tensor):
        is_cuda = True

        def to(self, device, non_blocking):
            calls.append("copy")
            return self.as_subclass(torch.Tensor).clone()

    def record_event():
        calls.append("event")
        return SimpleNamespace(query=lambda: False, synchronize=lambda: calls.append("wait"))

    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    stats, dice = tk.Stats(), torch.tensor([[1, 2, 3]]).as_subclass(OnGpu)
    stats.update({"dice": dice, "last": dice[:, 2:]})
    assert calls == ["copy", "event"] * 2
    assert [each.last for each in stats.values()] == [1, 2, 3, 3]
    assert calls[4:] == ["wait"] * 2
