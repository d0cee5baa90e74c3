import collections
import dataclasses
import datetime
import enum
import io
import json
import os
import pickle
import struct
import sys
import tracemalloc
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from munch import Munch
from torch import nn

from tensorkeep.formats.budget import UnreadableError
from tensorkeep.formats.reader import read, tensors_in
from tests.support import has, needs, sample

W = torch.arange(6.0).reshape(2, 3)


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def reread(request, tmp_path):
    def save_and_read(state):
        torch.save(
            state,
            tmp_path / "file.anything",
            _use_new_zipfile_serialization=request.param != "legacy",
            pickle_protocol=5 if request.param == "protocol 5" else 2,
        )
        return read(tmp_path / "file.anything")

    return save_and_read


def archive(path, data, storages=(), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("a/data.pkl", data)
        for key, content in enumerate(storages):
            file.writestr(f"a/data/{key}", content)
    return path


def tensor_pickle(count, shape, strides, offset=0):
    """A state dict of one float tensor, which claims what it is told to."""

    class Claim:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (..., offset, shape, strides, False, {})

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cuda:3", count) if value is ... else None

    Pickler(buffer := io.BytesIO(), 2).dump({"w": Claim()})
    return buffer.getvalue()


def test_tensors_of_every_kind_are_equal(reread):
    base = torch.randn(4, 6)
    state = {
        "view": base[1:3, ::2],
        "transposed": base.t(),
        "expanded": torch.arange(3).expand(2, 3),
        "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "parameter": nn.Parameter(torch.randn(2)),
        "conjugate": torch.randn(2, dtype=torch.complex64).conj(),
        "coo": base.relu().to_sparse(),
        "large": torch.randn(300_000),
        **{str(t): base.to(t) for t in (torch.bool, torch.bfloat16, torch.float8_e4m3fn)},
        "tagged": torch.randn(2),
    }
    if has("torch", "2.6"):
        state["uint16"] = torch.tensor([65535], dtype=torch.uint16)
    state["tagged"].note = "an attribute"
    contents = reread(state)
    assert not contents.inert
    torch.testing.assert_close(contents.state, state, rtol=0, atol=0, check_stride=False)
    assert contents.state["channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_tied_tensors_stay_tied_and_metadata_stays(reread):
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    state = reread(model.state_dict()).state
    assert state["0.weight"] is state["1.weight"]
    assert state._metadata["2"] == {"version": 2}


def test_plain_values_keep_their_types(reread):
    zone = datetime.timezone(datetime.timedelta(hours=-5))
    values = [
        {1: None, (2, "b"): 2**80},
        collections.OrderedDict(a=[1.5, True]),
        collections.defaultdict(list, a=[1]),
        collections.Counter([30, 30, 60]),
        collections.deque([1, 2], maxlen=5),
        {1, "a"},
        1 + 2j,
        b"\xff\x00",
        b"",
        "é中",
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cuda", 1),
        np.float32(0.25),
        np.bool_(True),
        Namespace(lr=0.1),
        Munch(a=Munch(b=1)),
        Path("a/b"),
        frozenset([1]),
        datetime.date(2024, 2, 29),
        datetime.timedelta(hours=36),
        datetime.datetime(2024, 2, 29, 1, 2, 3, 4),
        datetime.datetime(2024, 2, 29, tzinfo=zone),
    ]
    contents = reread({"w": W, "values": values})
    assert [(type(v), repr(v)) for v in contents.state["values"] if type(v) is not set] == [
        (type(v), repr(v)) for v in values if type(v) is not set
    ]
    assert contents.state["values"] == values


def test_numpy_arrays_are_equal(reread):
    arrays = [
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(3, dtype=">f4"),
        np.array(["cat", "dög"]),
        np.zeros((0, 2)),
        np.random.RandomState(0).get_state()[1],
    ]
    for got, wanted in zip(reread({"w": W, "a": arrays}).state["a"], arrays, strict=True):
        np.testing.assert_array_equal(got, wanted)
        assert got.dtype.name == wanted.dtype.name


class Settings(dict):
    pass


class Mode(enum.Enum):
    FAST = "fast"

    def __reduce_ex__(self, protocol):
        return Mode, (self.value,)  # As Python does, except early in 3.11.


@dataclasses.dataclass
class Recipe:
    lr: float
    parent: object = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2))
        self.register_buffer("scratch", torch.ones(1), persistent=False)
        self.gain = nn.Parameter(torch.randn(1))


@pytest.fixture(autouse=True)
def picklable_classes(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or Namespace(**globals()))


def test_unknown_classes_become_inert_data_and_are_reported(reread):
    recipe = Recipe(0.1)
    recipe.parent = recipe
    contents = reread(Settings(w=W, recipe=recipe, by_mode={Mode.FAST: 1}))
    assert type(contents.state) is dict
    assert contents.state["recipe"] == {
        "__class__": f"{__name__}.Recipe",
        "lr": 0.1,
        "parent": None,
    }
    assert contents.state["by_mode"] == [
        ({"__class__": f"{__name__}.Mode", "__args__": ["fast"]}, 1)
    ]
    assert contents.inert == {f"{__name__}.{name}" for name in ("Settings", "Recipe", "Mode")}


def test_a_whole_module_becomes_its_state_dict(reread):
    model = nn.DataParallel(Net())
    state = reread({"model": model, "optimizer": torch.optim.SGD(model.parameters())}).state
    assert list(state["model"]) == list(model.state_dict())
    torch.testing.assert_close(state["model"], model.state_dict(), rtol=0, atol=0)


def test_a_pickle_that_calls_a_function_calls_nothing(reread, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    contents = reread({"w": W, "trap": Trap()})
    assert not (tmp_path / "called").exists()
    assert contents.inert == {"posix.mkdir"}
    assert torch.equal(contents.state["w"], W)


def test_a_tensor_saved_on_a_gpu_is_read_from_a_recompressed_archive(tmp_path):
    data, storage = tensor_pickle(3, (2,), (1,), offset=1), struct.pack("<3f", 1, 2, 3)
    path = archive(tmp_path / "a.pt", data, [storage], zipfile.ZIP_DEFLATED)
    assert read(path).state["w"].tolist() == [2, 3]


def test_a_flipped_bit_is_found_unless_the_writer_left_checksums_out(tmp_path):
    weights = {"w": torch.full((5000,), 7, dtype=torch.uint8)}
    torch.save(weights, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 9, b"\7" * 8 + b"\6", 1))
    with pytest.raises(UnreadableError, match="CRC"):
        read(path)
    needs("torch", "2.6")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch.equal(read(path).state["w"], weights["w"])


def doubling(times):
    value = ("x",)
    for _ in range(times):
        value = (value, value)
    return value


def chain(length):
    links = [[]]
    for _ in range(length):
        links.append([links[-1]])
    return links


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (tensor_pickle(2**40, (1,), (1,)), "does not hold"),
        (tensor_pickle(1, (2**20, 2**20), (0, 0)), "far beyond its own size"),
        (tensor_pickle(1, (2,), (1,)), "past its storage"),
        (tensor_pickle(1, (1,), (1,), offset=-1), "counts"),
        (pickle.dumps(doubling(50)), "far beyond its own size"),
        (pickle.dumps(["x" * 100_000] * 10_000), "far beyond its own size"),
        (b"\x80\x02})" + b"\x85" * 30_000 + b"Ns.", "more than 64 deep"),
        (pickle.dumps(chain(100)), "more than 64 deep"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "cut off"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "no tensors"),
        (b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.", "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_claims_are_refused_before_memory_is_taken(tmp_path, data, reason):
    path = archive(tmp_path / "a.pt", data, [bytes(4)])
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableError, match=reason):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_zip_bomb_is_refused(tmp_path):
    data = tensor_pickle(20 << 20, (1,), (1,))
    path = archive(tmp_path / "a.pt", data, [bytes(80 << 20)], zipfile.ZIP_DEFLATED)
    with pytest.raises(UnreadableError, match="far beyond its own size"):
        read(path)


def test_a_skim_reads_scalars_and_leaves_weights(tmp_path):
    torch.save({"w": torch.ones(100), "loss": torch.tensor(0.5)}, tmp_path / "a.pt")
    state = read(tmp_path / "a.pt", skim=True).state
    assert (state["w"].is_meta, state["w"].shape, state["loss"].item()) == (True, (100,), 0.5)


def test_public_files_agree_with_torch_wherever_torch_opens_them():
    compared = 0
    for name, facts in json.loads(sample("facts.json").read_text())["ckpt"].items():
        if facts["weights_only_opens_with_map_location_cpu"]:
            path = sample(f"ckpt/{name}")
            theirs = list(tensors_in(torch.load(path, map_location="cpu")))
            ours = list(tensors_in(read(path).state))
            torch.testing.assert_close([t for _, t in ours], [t for _, t in theirs], rtol=0, atol=0)
            compared += 1
    assert compared == 5
