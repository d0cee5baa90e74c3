"""A registry on PostgreSQL and S3, from its first save to its rebuild."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.store import s3
from tests.server.serving import Server
from tests.states import assert_same, saved
from tests.support import repo_of


def pack_sizes(registry):
    return dict(repo_of(registry).store.list("packs/"))


def test_the_whole_life_of_a_registry(team_registry, postgres, s3_url, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0")
    registry = team_registry
    torch.manual_seed(0)
    model = nn.Linear(256, 256)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    state, expected = {"model": model, "optimizer": optimizer}, {}
    keep = tk.Keep(last=5, optimizer_last=1)
    with (
        Server(registry, tmp_path) as server,
        server.client(scope="train").start_run("r", keep=keep) as run,
    ):
        for step in range(7):
            model(torch.randn(4, 256)).square().mean().backward()
            optimizer.step()
            expected[step] = copy.deepcopy(model.state_dict())
            run.save(state, step=step)

    def check(registry, steps):
        assert [c.step for c in registry.checkpoints("r")] == steps
        for step in steps:
            assert_same(registry.weights(f"r@{step}"), expected[step])
        assert registry.verify().ok

    check(registry, [2, 3, 4, 5, 6])
    registry.prune("r", keep=tk.Keep(last=4))
    before = sum(pack_sizes(registry).values())
    assert registry.gc(empty_trash=True).unknown == []
    collected = sum(pack_sizes(registry).values())
    assert collected <= before - 256 * 256 * 4
    assert registry.compact().tensors
    assert sum(pack_sizes(registry).values()) < collected
    check(registry, [3, 4, 5, 6])

    registry.pin("r@3")
    registry.remove("r@4")
    rebuilt = tk.Registry(postgres.url(postgres.create_database()), store=s3_url, mlflow=False)
    with pytest.raises(tk.ConflictError, match="tensorkeep rebuild"):
        rebuilt.start_run("r")
    assert rebuilt.rebuild().problems == []
    check(rebuilt, [3, 5, 6])
    assert rebuilt.get("r@3").pinned
    fresh = nn.Linear(256, 256)
    resumed = {"model": fresh, "optimizer": torch.optim.AdamW(fresh.parameters())}
    with rebuilt.start_run("r", resume=True) as run:
        assert run.restore(resumed).step == 6
    assert_same(resumed["optimizer"].state_dict()["state"], optimizer.state_dict()["state"])


def test_reads_of_s3_are_cached_but_verify_reads_the_store(
    team_registry, postgres_url, monkeypatch
):
    body = torch.arange(5_000_000.0)
    states = [{"body": body, "head": torch.full([10_000], float(step))} for step in range(2)]
    for step, state in enumerate(states):
        saved(team_registry, state, step=step)
    reads, read_into = [], s3._S3Download.read_into

    def counted(self, offset, into):
        reads.append(len(into))
        read_into(self, offset, into)

    def moved(step):
        reads.clear()
        assert_same(tk.Registry(postgres_url).load(f"run@{step}"), states[step])
        return sum(reads)

    monkeypatch.setattr(s3._S3Download, "read_into", counted)
    assert [moved(0), moved(0), moved(1)] == [20_040_000, 0, 40_000]

    sizes = pack_sizes(team_registry)
    repo_of(team_registry).store.delete(max(sizes, key=sizes.get))
    assert [each.checkpoint.step for each in team_registry.verify().damaged] == [0, 1]
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0")
    with pytest.raises(tk.CorruptError, match=r"run@1 is damaged: s3://.* is missing"):
        team_registry.load("run")


def test_reads_of_the_latest_through_a_server_survive_pruning(team_registry, tmp_path):
    def train():
        with team_registry.start_run("run", keep=tk.Keep(last=1), resume=True) as run:
            for step in range(1, 13):
                run.save(state(step), step=step)

    def state(step):
        return {"a": torch.full([9000], step), "b": torch.full([9000], -step)}

    saved(team_registry, state(0))
    with Server(team_registry, tmp_path) as server, ThreadPoolExecutor() as pool:
        client, seen = server.client(), set()
        client.get("run")
        training = pool.submit(train)
        while 12 not in seen and not (training.done() and training.exception()):
            weights = client.load("run")
            seen.add(step := weights["a"][0].item())
            assert_same(weights, state(step))
        training.result()
    assert len(seen) > 1
