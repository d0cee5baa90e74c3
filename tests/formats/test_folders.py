import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tensorkeep.formats.budget import UnreadableError
from tensorkeep.formats.reader import read

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
A, B = torch.arange(6.0).reshape(2, 3), torch.ones(2, dtype=torch.bfloat16)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.fixture
def sharded(tmp_path):
    files = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    save_file({"a": A}, tmp_path / files["a"])
    save_file({"b": B}, tmp_path / files["b"])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def test_shards_are_read_through_their_index(sharded):
    same(read(sharded / "model.safetensors.index.json").state, {"a": A, "b": B})
    same(read(sharded).state, {"model": {"a": A, "b": B}})


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UnreadableError, match=r"00002-of-00002\.safetensors is missing"):
        read(sharded)
    with pytest.raises(UnreadableError, match="one shard of several"):
        read(sharded / "model-00001-of-00002.safetensors")


def test_an_index_cannot_reach_outside_its_folder(sharded):
    index = sharded / "inner" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"a": "../model-00001-of-00002.safetensors"}}))
    with pytest.raises(UnreadableError, match="outside its folder"):
        read(index)


def test_ties_that_safetensors_dropped_come_back(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "tied.safetensors")
    state = read(tmp_path / "tied.safetensors").state
    same(state, dict(model.state_dict()))
    assert state["0.weight"] is state["1.weight"]


def test_each_rank_keeps_its_random_state(sharded):
    for rank in (0, 1):
        torch.save({"cpu": A + rank}, sharded / f"rng_state_{rank}.pth")
    same(read(sharded).state["rng_state"], {0: {"cpu": A}, 1: {"cpu": A + 1}})


def test_a_dcp_folder_is_nested_again(tmp_path):
    tensors = {"model": {"fc.weight": A, "none": torch.ones(0, 2)}, "list": [B, {"x": A[0, 1]}]}
    plain = {"step": 7, "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["fc.weight"]}]}
    dcp.save(tensors | plain, checkpoint_id=tmp_path)
    contents = read(tmp_path)
    same({key: contents.state[key] for key in tensors}, tensors)
    assert {key: contents.state[key] for key in plain} == plain
    assert not contents.inert


class RowShards(dcp.DefaultSavePlanner):
    """Writes each tensor as the given spans of rows, as ranks would."""

    def __init__(self, *spans):
        super().__init__()
        self.spans = spans

    def create_local_plan(self):
        (whole,) = super().create_local_plan().items
        data, items = whole.tensor_data, []
        for start, end in self.spans:
            chunk = ChunkStorageMetadata(torch.Size([start, 0]), torch.Size([end - start, 3]))
            shard = TensorWriteData(chunk, data.properties, data.size)
            index = MetadataIndex("w", chunk.offsets)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=shard))
        return dcp.SavePlan(items, planner_data=self.mappings)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.state_dict["w"].narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()


def test_uneven_and_empty_dcp_shards_make_a_whole_tensor(tmp_path):
    whole = torch.randn(5, 3)
    dcp.save({"w": whole}, checkpoint_id=tmp_path, planner=RowShards((3, 5), (0, 3), (5, 5)))
    same(read(tmp_path).state, {"w": whole})


def test_an_unfinished_dcp_folder_says_what_is_missing(tmp_path):
    dcp.save({"w": A}, checkpoint_id=tmp_path)
    (tmp_path / "__0_0.distcp").write_bytes(b"PK")
    with pytest.raises(UnreadableError, match=r"__0_0\.distcp is cut off"):
        read(tmp_path)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(UnreadableError, match=r"\.metadata is missing"):
        read(tmp_path)
