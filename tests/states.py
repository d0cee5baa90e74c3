"""Saving a state in one line, and comparing two states bit for bit and type for type."""

import struct
from argparse import Namespace
from collections import defaultdict, deque

import numpy as np
import torch

from tests.support import repo_of


def saved(registry, state, name="run", step=0, **options):
    with registry.start_run(name, resume=True) as run:
        return run.save(state, step=step, **options).result()


def drifting(step, seed=0):
    """6 MB of several widths and sizes. Each step moves a tenth of the elements slightly."""
    kinds = {"large": (torch.bfloat16, 2_500_001), "middle": (torch.float32, 200_000)}
    kinds |= {"odd": (torch.int8, 20_001), "wide": (torch.complex64, 20_000)}
    kinds |= {f"bias{n}": (torch.float64, 100) for n in range(3)}
    chance, state = np.random.default_rng(seed), {}
    for name, (dtype, count) in kinds.items():
        data = np.frombuffer(bytearray(chance.bytes(count * dtype.itemsize)), np.uint8)
        data[:: 10 * dtype.itemsize] += np.uint8(step)
        state[name] = torch.from_numpy(data).view(dtype)
    return state


def fresh(size=10_000):
    """Floats that no other test has stored."""
    return torch.from_numpy(np.random.default_rng().random(size, np.float32))


def bits(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype)
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(a, b, where="state"):
    assert type(a) is type(b), where
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout), where
        assert a.requires_grad == b.requires_grad, where
        dense = [each if each.layout is torch.strided else each.to_dense() for each in (a, b)]
        assert bits(dense[0]) == bits(dense[1]), where
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), where
    elif isinstance(a, dict):
        assert_same(list(dict.keys(a)), list(dict.keys(b)), where)
        for key, x, y in zip(dict.keys(a), dict.values(a), dict.values(b), strict=True):
            assert_same(x, y, f"{where}[{key!r}]")
        if isinstance(a, defaultdict):
            assert a.default_factory is b.default_factory, where
    elif isinstance(a, list | tuple | deque):
        assert len(a) == len(b), where
        assert getattr(a, "maxlen", None) == getattr(b, "maxlen", None), where
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_same(x, y, f"{where}[{index}]")
    elif isinstance(a, Namespace):
        assert_same(vars(a), vars(b), where)
    elif isinstance(a, complex):
        assert_same([a.real, a.imag], [b.real, b.imag], where)
    elif isinstance(a, float):
        assert (a != a and b != b) or struct.pack("d", a) == struct.pack("d", b), where
    else:
        assert a == b, where


def packs(registry):
    return sorted((repo_of(registry).location.folder / "store" / "packs").rglob("*.pack"))


def flip_a_bit(path, offset=10):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
