import itertools
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.api.run import owned_run_of
from tensorkeep.backend.reads import reading
from tensorkeep.weights.load import crop
from tests.api.trainings import WIDTH, Net
from tests.distributed.launching import launch
from tests.distributed.training import (
    assert_equal,
    mesh,
    network,
    sharded,
    snapshot,
    start,
    state_of,
    train,
    whole,
)
from tests.server.serving import Server
from tests.support import has


def train_and_save(folder):
    state = state_of(sharded(0))
    torch.manual_seed(10 + dist.get_rank())
    train(state, 2)
    expected = snapshot(state)
    with start(folder) as run:
        run.save(state, step=2)
        draw = torch.rand(3)
        train(state)  # While the save is in flight.
    dcp.save({"model": state["model"].state_dict()}, checkpoint_id=folder.parent / "step_3")
    return expected, draw, snapshot(state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The registry, and for each of two ranks: what was saved, the next draw, the next state."""
    folder = tmp_path_factory.mktemp("sharded") / "registry"
    return folder, launch(2, train_and_save, folder)


def test_a_single_process_reads_whole_tensors(saved, tmp_path):
    folder, [(expected, *_), _] = saved
    registry = tk.Registry(folder)
    assert_equal(dict(registry.weights("run")), expected["model"])
    assert_equal(registry.load("run")["optimizer"]["state"], expected["optimizer"])
    model = network(1)
    registry.load_into(model, "run")
    assert_equal(whole(model.state_dict()), expected["model"])
    exported = registry.export("run", tmp_path / "model.safetensors")
    assert_equal(safetensors.torch.load_file(exported), expected["model"])
    assert registry.verify().ok


def save_and_restore_through(url):
    state, fresh = state_of(sharded(0)), state_of(sharded(1))
    train(state)
    with start(url, "remote") as run:
        run.log({"loss": 1}, step=1)
        run.save(state, step=1)
        run.restore(fresh)
    assert_equal(snapshot(fresh), snapshot(state))
    return snapshot(state)


def test_ranks_train_through_a_server_which_gives_whole_tensors(tmp_path, monkeypatch):
    with Server(tk.Registry(tmp_path / "served", mlflow=False), tmp_path) as server:
        monkeypatch.setenv("TENSORKEEP_TOKEN", server.token("train", "default"))
        expected, _ = launch(2, save_and_restore_through, server.url)
        assert_equal(server.client().weights("remote"), expected["model"])
        assert server.registry.run("remote").status == "finished"
        assert server.registry.verify().ok


def test_tied_shards_are_tied_again(saved):
    weights = tk.Registry(saved[0]).weights("run")
    assert weights["0.weight"] is weights["2.weight"]


def test_two_ranks_resume_as_one_process(saved):
    folder, [(expected, draw, _), _] = saved
    state = state_of(network(1))
    with start(folder, "alone", distributed=False) as run:
        run.restore(state, "run")
    assert_equal(snapshot(state), expected)
    assert_equal(torch.rand(3), draw)


def restore_and_train(folder, ref):
    state = state_of(sharded(1))
    torch.manual_seed(77)
    with start(folder, "resumed") as run:
        run.restore(state, ref)
    restored, draw = snapshot(state), torch.rand(3)
    train(state)
    return restored, draw, snapshot(state)


def test_two_ranks_resume_exactly_each_with_its_own_generators(saved):
    folder, before = saved
    after = launch(2, restore_and_train, folder, "run")
    assert not torch.equal(before[0][1], before[1][1])
    assert_equal(after[0], before[0])
    assert_equal(after[1][1], before[1][1])


@pytest.mark.parametrize("size", [1, 3])
def test_two_ranks_resume_as_another_number(saved, size):
    folder, before = saved
    after = launch(size, restore_and_train, folder, "run")
    seeded = torch.rand(3, generator=torch.Generator().manual_seed(77))
    for (restored, draw, _), expected in zip(
        after, [before[0][1], before[1][1], seeded], strict=False
    ):
        assert_equal(restored, before[0][0])
        assert_equal(draw, expected)


def test_a_single_process_checkpoint_restores_into_shards(tmp_path):
    state = state_of(network(0))
    train(state, 2)
    with start(tmp_path) as run:  # With no process group, the flag changes nothing.
        run.save(state, step=2)
    for restored, *_ in launch(2, restore_and_train, tmp_path, "run"):
        assert_equal(restored, snapshot(state))


def test_import_reads_what_two_ranks_gave_to_dcp_save(saved, registry):
    folder, [(*_, expected), _] = saved
    (checkpoint,) = registry.import_path(folder.parent / "step_3", run="imported")
    weights = registry.weights(checkpoint)
    for name in ("0.weight", "2.bias", "3.weight", "3.bias"):
        assert_equal(weights[name], expected["model"][name])


SHAPES = [(7, 5, 3), (1, 2, 9), (2, 0, 3), (131, 67, 4)]
if not has("torch", "2.7"):  # It cannot make empty shards.
    SHAPES = [(8, 7, 9), (131, 67, 4)]
PLACEMENTS = [Shard(0), Shard(1), Shard(2), Replicate()]


def counting(shape):
    return torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)


LOCALLY = {"src_data_rank": None} if has("torch", "2.7") else {}


def boxes(grid, layouts, fill):
    return {
        f"{shape} {number}": distribute_tensor(fill(shape), grid, layout, **LOCALLY)
        for shape in SHAPES
        for number, layout in enumerate(layouts)
    }


def resume_tensor_parallelism_inside_fsdp(folder):
    def build(seed):
        torch.manual_seed(seed)
        grid = mesh(2, 2, names=("data", "tensor"))
        model = nn.Sequential(nn.Linear(101, 12), nn.Linear(12, 8))
        parallelize_module(model, grid["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return state_of(fully_shard(model, mesh=grid["data"]))

    first, second = build(0), build(1)
    train(first)
    with start(folder) as run:
        run.save(first, step=1)
        run.restore(second)
    assert_equal(snapshot(second), snapshot(first))
    return snapshot(first)["model"]


def test_tensor_parallelism_inside_fsdp_resumes_and_reads_whole(tmp_path):
    expected, *_ = launch(4, resume_tensor_parallelism_inside_fsdp, tmp_path)
    assert_equal(tk.Registry(tmp_path).weights("run"), expected)


def save_boxes(folder):
    layouts = list(itertools.product(PLACEMENTS, repeat=2))
    with start(folder) as run:
        run.save(boxes(mesh(2, 2), layouts, counting), step=0, background=False)


def restore_boxes(folder):
    crop.WINDOW = 50_000
    layouts = [[placement] for placement in PLACEMENTS] * 4
    state = boxes(mesh(), layouts, lambda shape: -counting(shape))
    with start(folder) as run:
        run.restore(state)
    for name, tensor in boxes(mesh(), layouts, counting).items():
        assert_equal(state[name].to_local(), tensor.to_local())


def test_shards_along_any_axes_come_back_whole_and_in_any_other_layout(tmp_path):
    launch(4, save_boxes, tmp_path)
    registry = tk.Registry(tmp_path)
    state = registry.load("run")
    assert len(state) == 16 * len(SHAPES)
    for tensor in state.values():
        assert_equal(tensor, counting(tensor.shape))

    def check_ranges(stored):
        for index, tensor in enumerate(stored.manifest.tensors):
            low, high = tensor.size // 3 + 1, tensor.size - 5
            found = b"".join(stored.stream([(index, low, high)]))
            assert found == counting(tensor.shape).numpy().tobytes()[low:high]

    reading(backend_of(registry), "run", check_ranges)
    launch(3, restore_boxes, tmp_path)


class AppState:
    def __init__(self, state):
        self.parts = state["model"], state["optimizer"]

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(
            *self.parts, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )


def resume_other_forms(folder):
    def hybrid(seed):
        return fully_shard(network(seed), mesh=mesh(2, 1, names=("copies", "shards")))

    forms = {
        "stateful": (lambda seed: state_of(sharded(seed)), lambda state: {"app": AppState(state)}),
        "hybrid": (lambda seed: state_of(hybrid(seed)), dict),
        "scalars": (lambda seed: state_of(sharded(seed), torch.optim.NAdam), dict),
    }
    for name, (build, form) in forms.items():
        first, second = build(0), build(1)
        train(first)
        with start(folder, name) as run:
            run.save(form(first), step=1)
            run.restore(form(second))
        assert_equal(snapshot(second), snapshot(first))
        for state in (first, second):
            torch.manual_seed(5)
            train(state)
        assert_equal(snapshot(second), snapshot(first))


def test_get_state_dict_hybrid_sharding_and_other_optimizers_resume(tmp_path):
    launch(2, resume_other_forms, tmp_path)


def measure_shares(folder):
    from tensorkeep.repository import blob_reader

    model = fully_shard(nn.Linear(2048, 2048, bias=False), mesh=mesh())
    with start(folder) as run:
        run.save(model, step=0).result()
        asked, read = [], blob_reader.read_located
        blob_reader.read_located = lambda *args: (asked.extend(args[2]), read(*args))
        run.restore(model)
        return len(owned_run_of(run)._staging._buffer), {each.blob for each in asked}


def test_each_rank_copies_and_reads_only_its_own_shards(tmp_path):
    (staged, first), (other, second) = launch(2, measure_shares, tmp_path)
    assert staged == other == 1024 * 2048 * 4
    assert len(first) == len(second) == 1
    assert first != second


def try_unusable(folder):
    model = sharded(0)
    if dist.get_rank() == 0:
        with start(folder, "alone", distributed=False) as run:
            run.save(network(0), step=0)
            with pytest.raises(tk.InvalidInputError, match="distributed=True"):
                run.save(model, step=1)
            with pytest.raises(tk.InvalidInputError, match="distributed=True"):
                run.restore(model)
    with start(folder) as run:
        sums = DTensor.from_local(torch.ones(2), mesh(), [Partial()])
        with pytest.raises(tk.InvalidInputError, match=r"\['sums'\] is a DTensor of partial"):
            run.save({"sums": sums}, step=0)
        striped = [_StridedShard(0, split_factor=2)]
        stripes = DTensor.from_local(torch.ones(4), mesh(), striped, shape=(8,), stride=(1,))
        with pytest.raises(tk.InvalidInputError, match="overlap or leave gaps"):
            run.save({"stripes": stripes}, step=0, background=False)
        other = fully_shard(nn.Sequential(nn.Linear(101, 100)), mesh=mesh())
        before = whole(other.state_dict())
        with pytest.raises(tk.MismatchError, match=r"0.weight: \(101, 101\) saved, \(100, 101\)"):
            run.restore(other, "alone")
        assert_equal(whole(other.state_dict()), before)


def test_what_cannot_be_used_is_refused_and_one_rank_alone_never_waits(tmp_path):
    launch(2, try_unusable, tmp_path)


def save_three_times(registry):
    state, expected = state_of(sharded(0)), []
    keep = tk.Keep(last=3, optimizer_last=2)
    with registry.start_run("run", keep=keep, distributed=True) as run:
        for step in range(3):
            train(state)
            run.save(state, step=step)
            expected.append(snapshot(state))
    return expected


def restore_step_1(registry):
    state = state_of(sharded(1))
    with registry.start_run("resumed", distributed=True) as run:
        with pytest.raises(tk.MismatchError, match="slimmed"):
            run.restore(state, "run@0")
        run.restore(state, "run@1")
    return snapshot(state)


def test_shards_in_postgres_and_s3_survive_slimming_and_compaction(team_registry):
    expected, _ = launch(2, save_three_times, team_registry)
    team_registry.compact()
    team_registry.gc(empty_trash=True)
    assert team_registry.verify().ok
    assert_equal(team_registry.weights("run@0"), expected[0]["model"])
    assert_equal(launch(3, restore_step_1, team_registry)[2], expected[1])


def resume_with_the_layers_reordered(folder):
    def build(order):
        model = fully_shard(Net(order), mesh=mesh())
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    def moments(state):
        named = state["model"].named_parameters()
        return whole({name: state["optimizer"].state[each] for name, each in named})

    source, target = build("abc"), build("cab")
    source["model"](torch.randn(4, WIDTH)).sum().backward()
    source["optimizer"].step()
    with start(folder) as run:
        run.save(source, step=1)
        run.restore(target)
    return moments(target), moments(source)


def test_sharded_moments_follow_their_layers(tmp_path):
    for restored, expected in launch(2, resume_with_the_layers_reordered, tmp_path / "registry"):
        assert_equal(restored, expected)
