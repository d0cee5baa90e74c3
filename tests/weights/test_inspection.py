"""Looking for NaN, and comparing checkpoints."""

import math

import pytest
import torch

import tensorkeep as tk
from tensorkeep.weights import difference, stored_checkpoint
from tests.states import saved


def layer(*values):
    return {"module.w": torch.tensor(values), "module.b": torch.zeros(1)}


@pytest.fixture
def pair(registry):
    """The second checkpoint differs only in its average, and in the optimizer."""
    for step, value in enumerate([2.0, math.nan]):
        optimizer = {"state": {0: {"m": torch.tensor([value])}}, "param_groups": []}
        state = {"model": layer(1.0, 2.0), "ema": layer(1.0, value), "optimizer": optimizer}
        saved(registry, state | {"scale": torch.ones(1)}, step=step)
    return registry.checkpoints("run")


def changes(diff):
    return {each.name: (each.change, each.nonfinite) for each in diff.tensors}


def test_a_second_model_is_compared_on_request_and_else_counted_as_left_out(registry, pair):
    plain = registry.diff(*pair)
    assert (changes(plain), plain.left_out) == ({"w": ("same", 0), "b": ("same", 0)}, 4)
    assert changes(registry.diff(*pair, key="ema"))["w"] == ("changed", 1)
    whole = registry.diff(*pair, whole=True)
    assert changes(whole) == dict.fromkeys(
        ["model/w", "model/b", "ema/b", "scale"], ("same", 0)
    ) | {"ema/w": ("changed", 1)}
    assert whole.left_out == 1
    entries = [each.entry for each in registry.tensors(pair[1])]
    assert entries == ["model", "model", "ema", "ema", None, None]
    with pytest.raises(tk.InvalidInputError, match="not both"):
        registry.diff(*pair, key="ema", whole=True)


def test_the_command_says_what_it_left_out(registry, pair, cli):
    assert "Not compared: 4 other tensors" in cli(registry, "diff", "run@0", "run@1").out
    assert "changed, 1 not finite" in cli(registry, "diff", "run@0", "run@1", "--whole").out


def test_models_pair_up_under_different_keys_and_wrappers(registry):
    bare = saved(registry, {"w": torch.ones(2), "b": torch.zeros(1)}, "bare")
    nested = saved(registry, {"state_dict": layer(1.0, 1.0)}, "nested")
    same = {"w": ("same", 0), "b": ("same", 0)}
    assert changes(registry.diff(bare, nested, whole=True)) == same
    assert changes(registry.diff(nested, bare, whole=True)) == same


def test_what_is_not_finite_comes_first_also_against_zeros(registry):
    before = {"zero": 0.0, "far from zero": 0.0, "little": 1.0, "much": 1.0, "same": 1.0}
    after = {"zero": 1.0, "far from zero": 9.0, "little": 1.5, "much": 5.0, "same": 1.0}
    before |= {"broke": 0.0, "still broken": math.nan, "mended": math.inf}
    after |= {"broke": math.inf, "still broken": math.nan, "mended": 1.0, "new": 1.0}
    for step, values in enumerate([before, after]):
        saved(registry, {name: torch.full([5000], x) for name, x in values.items()}, step=step)
    order = [each.name for each in registry.diff("run@0", "run@1").most_moved()]
    assert order == [
        *("broke", "still broken", "mended", "new"),
        *("much", "little", "far from zero", "zero", "same"),
    ]


def test_unchanged_tensors_are_read_only_up_to_a_limit(registry, monkeypatch):
    monkeypatch.setattr(difference, "_UNCHANGED_BYTES", 100)
    checkpoint = saved(registry, {"large": torch.ones(26), "small": torch.ones(25)})
    found = changes(registry.diff(checkpoint, checkpoint))
    assert found == {"large": ("same", None), "small": ("same", 0)}


def test_nan_and_infinities_are_counted_in_each_dtype_and_across_windows(registry, monkeypatch):
    monkeypatch.setattr(stored_checkpoint, "WINDOW", 16)
    values = torch.tensor([1, math.nan, 2, -math.inf, 3])
    dtypes = torch.bfloat16, torch.float8_e5m2, torch.float64, torch.half, torch.complex64
    state = {str(dtype): values.to(dtype) for dtype in dtypes}
    fine = {"ints": torch.arange(3), "empty": torch.ones(0), "ones": torch.ones(7)}
    assert registry.nonfinite(saved(registry, fine | state)) == dict.fromkeys(state, 2)
