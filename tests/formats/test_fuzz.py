"""Whatever is done to a file, it is read or refused with one of tensorkeep's own errors."""

import collections
import datetime
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from tensorkeep.errors import TensorkeepError
from tensorkeep.formats.content_facts import digests, facts
from tensorkeep.formats.reader import read
from tensorkeep.weights.save.capture import capture
from tests.formats.mutation import mutations
from tests.support import has

pytestmark = pytest.mark.filterwarnings("ignore")
UNSIGNED = torch.uint16 if has("torch", "2.6") else torch.uint8
STATE = {
    "model": collections.OrderedDict(w=torch.ones(2, 3).t(), b=torch.ones(2, dtype=UNSIGNED)),
    "sparse": torch.eye(2).to_sparse(),
    "global_step": np.int64(3),
    "loss": torch.tensor(0.5),
    "args": Namespace(path=Path("a"), seen={1}, at=datetime.datetime(2024, 1, 1), z=1j),
    "more": [np.eye(2), collections.deque([b"x"]), torch.Size([1]), torch.device("cpu")],
}


def survives(path, write, data, rounds):
    outcomes = collections.Counter()
    for number, damaged in enumerate(mutations(data, rounds)):
        write(damaged)
        try:
            contents = read(path, skim=number % 4 == 0)
            facts(contents, path.name)
            if number % 4:
                digests(contents.state)
                capture(contents.state)
            outcomes["read"] += 1
        except TensorkeepError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > rounds / 50


@pytest.mark.parametrize(("state", "protocol"), [(STATE, 2), (STATE, 5), (nn.Linear(1, 1), 2)])
def test_the_pickle_inside_a_sound_archive(tmp_path, state, protocol):
    torch.save(state, path := tmp_path / "a.pt", pickle_protocol=protocol)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def write(damaged):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (entries | {"a/data.pkl": damaged}).items():
                archive.writestr(name, data)

    survives(path, write, entries["a/data.pkl"], 500)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_torch_file(tmp_path, zipped):
    torch.save(STATE, path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    survives(path, path.write_bytes, path.read_bytes(), 400)


def test_safetensors(tmp_path):
    save_file({"a": torch.ones(2, 3), "b": torch.ones(9)}, path := tmp_path / "a", {"step": "1"})
    survives(path, path.write_bytes, path.read_bytes(), 400)


def test_dcp_metadata(tmp_path):
    dcp.save({"model": {"w": torch.ones(2, 3)}, "list": [{"step": 1}]}, checkpoint_id=tmp_path)
    path = tmp_path / ".metadata"
    survives(tmp_path, path.write_bytes, path.read_bytes(), 400)
