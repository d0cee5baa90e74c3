import dataclasses
import enum
import json
import random
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp
from munch import Munch
from torch import nn

import tensorkeep as tk
from tensorkeep.store import tree
from tests.states import assert_same, packs, saved
from tests.support import has

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    )
    if name != "float8_e8m0fnu" or has("torch", "2.7")
]


def noise(dtype, shape, seed=0):
    """Any bit pattern, NaNs with payloads among them."""
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(
        0, 2 if dtype is torch.bool else 256, count, np.uint8
    )
    return (
        torch.tensor(raw).view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)
    )


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 40]), max_size=3))
    tensor = noise(draw(st.sampled_from(DTYPES)), shape, draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


keys = st.one_of(st.text(max_size=4), st.integers(), st.none(), st.tuples(st.integers(), st.text()))
plain = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.just(7**4000), st.floats(), st.complex_numbers()),
    *(st.text(st.characters(codec=None)), st.binary(), st.datetimes(), st.dates(), st.timedeltas()),
    *(st.sets(keys, max_size=3), st.frozensets(keys, max_size=3), st.just(Path("a/b"))),
    st.dictionaries(keys, st.integers(), max_size=3).map(Counter),
)
numpy_values = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
rich = st.one_of(
    *(tensors(), numpy_values, hnp.from_dtype(np.dtype("f4")), hnp.from_dtype(np.dtype("f8"))),
    st.sampled_from([*DTYPES, torch.device("cuda:3"), torch.Size([2, 3])]),
)


def nested(leaves):
    def containers(inner):
        items, pairs = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
        named = st.dictionaries(st.sampled_from(["a", "items", "keys", "t"]), inner, max_size=3)
        return st.one_of(
            *(items, items.map(tuple), items.map(lambda each: deque(each, 5))),
            *(pairs, pairs.map(OrderedDict), pairs.map(lambda each: defaultdict(list, each))),
            *(named.map(Munch), named.map(lambda each: Namespace(**each))),
        )

    return st.recursive(leaves, containers, max_leaves=12)


@settings(max_examples=300)
@given(nested(plain))
def test_plain_values_come_back_with_their_types_through_strict_json(value):
    text = json.dumps(tree.encode(value), allow_nan=False)
    assert_same(tree.decode(json.loads(text)), value)


def test_any_state_comes_back_bit_for_bit(registry):
    with registry.start_run("r") as run:

        @settings(max_examples=60)
        @given(nested(plain | rich | tensors()), st.booleans())
        def check(state, background):
            checkpoint = run.save(state, step=0, background=background).result()
            assert_same(registry.load(checkpoint), state)

        check()


@pytest.mark.parametrize("background", [True, False])
def test_every_dtype_and_layout_comes_back(registry, background):
    base = torch.randn(3000, 1000)
    state = {
        **{f"{dtype} {n}": noise(dtype, (n, 3)) for dtype in DTYPES for n in (2, 5, 9000)},
        "several blocks": base,
        "transposed": base.T,
        "view": base[5:9, ::3],
        "expanded": torch.arange(3.0).expand(5000, 3),
        "conjugate": [torch.randn(n, dtype=torch.complex64).conj() for n in (3, 4, 5000)],
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 4),
        "parameter": nn.Parameter(torch.randn(3)),
        "needs grad": torch.randn(3, requires_grad=True),
        "coo": torch.eye(4).to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True),
        "csr": torch.eye(4).to_sparse_csr(),
        "arrays": [
            np.arange(6, dtype=">i4").reshape(2, 3).T,
            np.array(["a", "bcd"]),
            np.empty((0, 2)),
        ],
        "record": np.array([(1, 2.5)], dtype=[("a", "i2"), ("b", "f8")]),
        "labels": Counter(np.array([1, 1, 2])),
        "generator": np.random.default_rng(1).bit_generator.state,
        "when": datetime(2026, 1, 2, tzinfo=UTC),
    }
    assert_same(registry.load(saved(registry, state, background=background)), state)


def test_memory_format_and_ties_are_kept(registry):
    image = torch.randn(2, 3, 40, 50).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(100, 100)
    state = {"image": image, "a": weight, "b": weight.detach(), "equal": weight.clone()}
    loaded = registry.load(saved(registry, state))
    assert_same(loaded, state)
    assert loaded["image"].stride() == image.stride()
    assert loaded["a"] is loaded["b"]
    assert loaded["a"].data_ptr() != loaded["equal"].data_ptr()


def test_subclasses_come_back_as_their_plain_values(registry):
    @dataclasses.dataclass
    class Options:
        rate: float

    state = [enum.Enum("Mode", {"FAST": 2}).FAST, namedtuple("Pair", "a b")(1, 2), Options(0.5)]
    state += [type("Name", (str,), {})("x"), enum.IntEnum("Level", "LOW").LOW]
    assert_same(registry.load(saved(registry, state)), [2, (1, 2), {"rate": 0.5}, "x", 1])


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: print, r"state\['extra'\]\[0\] is a builtin_function"),
        (object, r"state\['extra'\]\[0\] is a object"),
        (lambda: np.array([{}]), "array of objects"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(3), "lazy module"),
        (looped, "contains itself"),
    ],
)
def test_what_needs_pickle_is_refused_at_once_with_its_path(registry, value, cause):
    with registry.start_run("r") as run, pytest.raises(tk.InvalidInputError, match=cause):
        run.save({"w": torch.ones(2), "extra": [value()]}, step=0)
    assert registry.checkpoints("r") == []


def test_equal_tensors_are_stored_once_across_runs(registry):
    frozen = torch.randn(500, 500)
    saved(registry, {"frozen": frozen, "twin": frozen.clone(), "head": torch.randn(5000)}, "a")
    saved(registry, {"frozen": frozen, "head": torch.randn(5000)}, "b")
    assert sum(path.stat().st_size for path in packs(registry)) == pytest.approx(
        1_040_000, abs=2000
    )


def test_generators_resume_their_sequences(registry):
    def draw():
        return [
            torch.rand(1, generator=state["torch"]).item(),
            *(state[name].random() for name in ("numpy", "legacy", "python")),
        ]

    state = {
        "torch": torch.Generator().manual_seed(1),
        "numpy": np.random.default_rng(2),
        "legacy": np.random.RandomState(3),
        "python": random.Random(4),
    }
    with registry.start_run("r") as run:
        run.save(state, step=0)
        expected = draw()
        run.restore(state)
    assert draw() == expected
