"""A small model whose shards are uneven or empty, and ways to compare what it holds."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tensorkeep as tk


def network(seed):
    """Its last layer has one row, so every rank but the first has an empty shard of it."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(101, 101), nn.BatchNorm1d(101), nn.Linear(101, 101), nn.Linear(101, 1)
    )
    model[2].weight = model[0].weight
    return model


def mesh(*shape, names=None):
    return dist.init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def sharded(seed):
    return fully_shard(network(seed), mesh=mesh())


def state_of(model, optimizer=torch.optim.AdamW):
    return {"model": model, "optimizer": optimizer(model.parameters()), "random": tk.RandomState()}


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(8, 101)).square().mean().backward()
        state["optimizer"].step()


def whole(value):
    """A copy in which torch itself has gathered each DTensor."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def snapshot(state):
    optimizer = state["optimizer"].state_dict()
    return whole({"model": state["model"].state_dict(), "optimizer": optimizer["state"]})


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def start(registry, name="run", **options):
    return tk.Registry(registry, mlflow=False).start_run(
        name, **{"resume": True, "distributed": True} | options
    )


def pack_bytes(registry):
    return sum(path.stat().st_size for path in registry.rglob("*.pack"))
