import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorkeep as tk
from tensorkeep.integrations.dcp import RegistryReader, RegistryWriter
from tests.distributed.launching import launch
from tests.distributed.training import (
    assert_equal,
    network,
    sharded,
    snapshot,
    start,
    state_of,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def for_dcp(state, **more):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, **more}


def parameters_and_moments(state):
    found = snapshot(state)
    return {k: v for k, v in found["model"].items() if "running" not in k}, found["optimizer"]


def save(folder):
    state = state_of(sharded(0))
    train(state)
    with start(folder) as run:
        writer = RegistryWriter(run, step=1, metrics={"loss": 0.5})
        dcp.save(for_dcp(state, seen=[1, ("a", None)]), storage_writer=writer)
        stage = {f"stage_{dist.get_rank()}": {"weight": torch.full((2,), dist.get_rank())}}
        old = sharded_tensor.ones(ChunkShardingSpec(1, ["rank:0/cpu", "rank:1/cpu"]), 2, 3)
        old.local_tensor().mul_(dist.get_rank())
        dcp.save({"old": old}, storage_writer=RegistryWriter(run, step=3))
        dcp.async_save(stage, storage_writer=RegistryWriter(run, step=2)).result()
    with start(folder, "alone", distributed=False, resume=False) as run:
        with pytest.raises(dcp.CheckpointException, match="distributed=True"):
            dcp.save({"a": 1}, storage_writer=RegistryWriter(run, step=0))
        dist.barrier()
    return writer.checkpoint, parameters_and_moments(state)


def load(folder):
    state = state_of(sharded(1))
    loaded = for_dcp(state, seen=[])
    dcp.load(loaded, storage_reader=RegistryReader(tk.Registry(folder), "run@1"))
    parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
    set_state_dict(state["model"], state["optimizer"], **parts)
    return loaded["seen"], parameters_and_moments(state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, launch(2, save, folder)


def test_dcp_save_makes_an_ordinary_checkpoint(saved):
    folder, [(checkpoint, (weights, _)), (other, _)] = saved
    registry = tk.Registry(folder)
    assert checkpoint == other == registry.get("run@1")
    assert checkpoint.metrics == {"loss": 0.5}
    found = registry.weights(checkpoint)
    assert_equal({name: found[name] for name in weights}, weights)
    state = registry.load(checkpoint)
    assert state["seen"] == [1, ("a", None)]
    assert state["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)


def test_ranks_may_save_different_keys_asynchronously(saved):
    expected = {f"stage_{rank}": {"weight": torch.tensor([rank, rank])} for rank in (0, 1)}
    assert_equal(tk.Registry(saved[0]).load("run@2"), expected)


def test_a_sharded_tensor_of_the_older_kind_comes_back_whole(saved):
    assert tk.Registry(saved[0]).load("run@3")["old"].tolist() == [[0, 0, 1], [0, 0, 1]]


def test_dcp_load_reshards(saved):
    folder, [(_, expected), _] = saved
    for seen, found in launch(3, load, folder):
        assert seen == [1, ("a", None)]
        assert_equal(found, expected)


def test_dcp_load_reads_what_run_save_wrote(registry):
    with registry.start_run("run") as run:
        run.save({"model": network(0), "epoch": 3}, step=7)
    state, reader = {"model": (model := network(1)), "epoch": 0}, RegistryReader(registry, "run")
    dcp.load(state, storage_reader=reader)
    assert (reader.checkpoint.step, state["epoch"]) == (7, 3)
    assert_equal(model.state_dict(), network(0).state_dict())
    with pytest.raises(tk.NotFoundError):
        RegistryReader(registry, "run@8")


def test_slimming_frees_the_optimizer_and_dcp_load_then_says_so(registry):
    state = state_of(nn.Linear(101, 101))
    with registry.start_run("run", keep=tk.Keep(last=2, optimizer_last=1)) as run:
        for step in (1, 2):
            train(state)
            dcp.save(for_dcp(state), storage_writer=RegistryWriter(run, step=step))
    assert list(registry.load("run@1")) == ["model"]
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*optimizer"):
        dcp.load(for_dcp(state), storage_reader=RegistryReader(registry, "run@1"))
