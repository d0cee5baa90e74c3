import numpy as np
import pytest
from hypothesis import given, strategies as st

import tensorkeep as tk
from tensorkeep.store import delta
from tensorkeep.store.packs import RAW


def round_trip(data, base, width):
    codec, coded = delta.encode(memoryview(data), memoryview(base), width)
    if codec == RAW:
        return len(coded), bytes(coded)
    block = bytearray(base)
    delta.decode(memoryview(coded), codec, memoryview(block))
    return len(coded), bytes(block)


@given(st.sampled_from(delta.WIDTHS), st.binary(max_size=200), st.randoms(), st.integers(0, 9))
def test_any_bit_pattern_comes_back_and_never_grows(width, head, random, odd):
    # The equal tails make coding pay, so that the arbitrary heads do go through it.
    tail = random.randbytes(64) * 64 + bytes(odd)
    data, base = head + tail, random.randbytes(len(head)) + tail
    size, back = round_trip(data, base, width)
    assert back == data
    assert size < len(data)


@pytest.mark.parametrize("width", delta.WIDTHS)
def test_differences_that_wrap_around_come_back(width):
    limits = np.iinfo(f"i{width}")
    edges = np.array([limits.min, limits.min + 1, -1, 0, 1, limits.max], f"<i{width}")
    data, base = (np.tile(grid.ravel(), 500).tobytes() for grid in np.meshgrid(edges, edges))
    size, back = round_trip(data, base, width)
    assert back == data
    assert size < len(data)


def test_noise_stays_raw():
    data, base = (np.random.default_rng(seed).bytes(1 << 18) for seed in (1, 2))
    assert delta.encode(memoryview(data), memoryview(base), 4)[0] == RAW


def test_a_cut_block_is_corrupt():
    data = bytes(4096)
    codec, coded = delta.encode(memoryview(data), memoryview(data), 4)
    for length in range(len(coded)):
        with pytest.raises(tk.CorruptError):
            delta.decode(memoryview(coded)[:length], codec, memoryview(bytearray(data)))
