import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tensorkeep as tk


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 5)), min_size=1))
def test_weighted_statistics_match_numpy_far_from_zero(updates):
    stats = tk.Stats()
    for value, n in updates:
        stats.update({"x": 1e9 + value}, n)
    values = np.repeat([1e9 + value for value, _ in updates], [n for _, n in updates])
    x = stats["x"]
    assert (x.count, x.min, x.max, x.last) == (len(values), values.min(), values.max(), values[-1])
    assert (x.mean, x.std) == pytest.approx((values.mean(), values.std()), abs=1e-4, rel=0)


def test_line_and_reset():
    stats = tk.Stats()
    stats.update({"loss": torch.tensor([0.4312], requires_grad=True), "acc": np.float32(0.9)})
    assert stats.line() == "avg_loss: 0.4312, avg_acc: 0.9000"
    stats.reset()
    assert stats.line() == ""
    assert "loss" not in stats


def test_values_that_are_not_finite_are_counted_apart():
    stats = tk.Stats()
    for value in (1, math.nan, 3, math.inf):
        stats.update({"loss": value})
    loss = stats["loss"]
    assert (loss.count, loss.mean, loss.max, loss.nonfinite, loss.last) == (2, 2, 3, 2, math.inf)
    assert stats.line() == "avg_loss: 2.0000 (2 not finite)"


@pytest.mark.parametrize("value", ["0.5", None, ["1"], torch.ones(2, 2), 1j, 10**400])
def test_what_is_not_one_number_is_refused_and_nothing_is_counted(value):
    stats = tk.Stats()
    with pytest.raises(tk.InvalidInputError, match="'bad'"):
        stats.update({"good": 1, "bad": value})
    assert not stats


def test_memory_does_not_grow():
    stats = tk.Stats()
    tracemalloc.start()
    for step in range(20_000):
        stats.update({"loss": step})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100_000
