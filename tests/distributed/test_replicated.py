import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorkeep as tk
from tensorkeep.api.run import owned_run_of
from tests.distributed.launching import launch
from tests.distributed.training import (
    assert_equal,
    network,
    pack_bytes,
    snapshot,
    start,
    state_of,
    train,
)


class Sampler:
    def __init__(self, order):
        self.order = order

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def train_with_ddp(folder):
    rank = dist.get_rank()
    state = state_of(nn.parallel.DistributedDataParallel(network(0)))
    torch.manual_seed(rank)
    train(state)
    with start(folder, resume=False, config={"rank": rank}, keep=tk.Keep(last=1)) as run:
        run.log({"loss": 1.0 + rank, f"only_{rank}": 0}, step=1)
        run.save(state, step=0)
        checkpoint = run.save(state, step=1, metrics={"score": rank}).result()
        staged = len(owned_run_of(run)._staging._buffer)
        return run.name, run.config, checkpoint, run.stats.reduce()["loss"], staged, snapshot(state)


def test_ranks_share_one_run_in_which_rank_0_records_and_writes_the_replicas(tmp_path):
    start(tmp_path).close()
    first, second = launch(2, train_with_ddp, tmp_path)
    registry = tk.Registry(tmp_path)
    assert first[:3] == second[:3] == ("run_1", {"rank": 0}, registry.get("run_1"))
    assert [(run.name, run.status) for run in registry.runs()][1:] == [("run_1", "finished")]
    assert registry.run("run_1").metrics == {"loss": 1.0, "only_0": 0, "score": 0}
    assert [checkpoint.step for checkpoint in registry.checkpoints("run_1")] == [1]
    assert (second[3].count, second[3].mean) == (2, 1.5)

    one_copy = 3 * 101 * 101 * 4  # The tied weight and its two moments; the rest is small.
    assert one_copy < pack_bytes(tmp_path) < one_copy * 1.5
    assert second[4] < one_copy / 3 < one_copy < first[4]
    statistics = [each[5]["model"]["module.1.running_mean"] for each in (first, second)]
    assert not torch.equal(*statistics)
    assert_equal(registry.weights("run_1")["1.running_mean"], statistics[0])


def own_values(rank):
    return {
        "seen": {"files": ["a"] * rank, "count": rank, "epoch": 4},
        "sampler": Sampler(torch.arange(5000 + rank)),
        "generator": torch.Generator().manual_seed(rank),
        "queue": torch.full((100, 100), float(rank)),
    }


def save_own_values(folder):
    with start(folder) as run:
        run.save(own_values(dist.get_rank()), step=0)


def restore_own_values(folder):
    state, expected = own_values(9), own_values([0, 1, 0][dist.get_rank()])
    with start(folder) as run:
        run.restore(state)
    assert state["seen"] == expected["seen"]
    assert state["generator"].initial_seed() == expected["generator"].initial_seed()
    assert_equal(state["sampler"].order, expected["sampler"].order)
    assert_equal(state["queue"], expected["queue"])


def test_each_rank_gets_its_own_values_back_and_a_new_rank_those_of_rank_0(tmp_path):
    launch(2, save_own_values, tmp_path)
    registry = tk.Registry(tmp_path)
    registry.gc(empty_trash=True)
    launch(3, restore_own_values, tmp_path)
    assert registry.load("run")["seen"] == {"files": [], "count": 0, "epoch": 4}


def disagree(folder):
    rank = dist.get_rank()
    with pytest.raises(tk.InvalidInputError, match="not the registry that rank 0 uses"):
        start(folder / f"own_{rank}")
    with pytest.raises(tk.InvalidInputError):
        start(folder, "a@b")
    with start(folder) as run:
        with pytest.raises(tk.InvalidInputError, match="step 0 while rank 1 called save at step 1"):
            run.save({}, step=rank)
        with pytest.raises(tk.InvalidInputError, match=r"state\['x'\] is a object"):
            run.save({"x": object() if rank else 0}, step=0)
        stages = run.save({"model": nn.Linear(2, 2 + rank)}, step=0)
        assert "has other names, shapes or dtypes on rank 1" in str(stages.exception())
        with pytest.raises(tk.InvalidInputError, match=r"\['model'\]\['weight'\] has other names"):
            run.save({}, step=1)
        assert run.restore({}) is None
        run.save({"model": network(0)}, step=2)

        model = network(1)
        with pytest.raises(tk.MismatchError, match="was not saved"):
            run.restore({"model": model} | ({"more": 0} if rank else {}))
        assert_equal(model.state_dict(), network(1).state_dict())


def test_a_mistake_on_one_rank_is_raised_on_all_and_the_run_goes_on(tmp_path):
    launch(2, disagree, tmp_path / "registry")
    assert [each.step for each in tk.Registry(tmp_path / "registry").checkpoints("run")] == [2]


def destroy_the_group_first(folder):
    run = start(folder)
    run.save({"rank": dist.get_rank()}, step=0)
    dist.destroy_process_group()
    run.close()


def test_a_save_in_flight_outlives_destroy_process_group(tmp_path):
    launch(2, destroy_the_group_first, tmp_path)
    assert tk.Registry(tmp_path).load("run") == {"rank": 0}
