import copy

import pytest
import torch
from safetensors.torch import load as parse_safetensors
from torch import nn

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.reads import open_stored
from tensorkeep.weights.devices import cuda_problem
from tensorkeep.weights.safetensors_file import SafetensorsFile
from tests.states import assert_same, flip_a_bit, packs, saved


def mlp(hidden=4, out=2):
    return nn.Sequential(nn.Linear(3, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, out))


def one(value):
    return {"w": torch.full((2,), float(value))}


@pytest.mark.parametrize(
    ("state", "key", "expected"),
    [
        (one(1), None, 1),
        ({"model": one(1), "ema": one(2)}, None, 1),
        ({"model": one(1), "ema": one(2)}, "ema", 2),
        ({"params": one(1), "state_dict": one(2), "epoch": 3}, None, 2),
        ({"g": one(1), "opt": {"state": {0: one(2)}, "param_groups": []}}, None, 1),
        ({"nets": {"g": one(1), "d": one(2)}}, "nets/d", 2),
        ({"nets": [one(1)], "random": tk.RandomState()}, None, 1),
        ({"model": one(1), "live": nn.ParameterDict(one(2)), "loss": nn.MSELoss()}, None, 1),
        (
            {"state": {"model": nn.ParameterDict(one(1))}, "teacher": nn.ParameterDict(one(2))},
            None,
            1,
        ),
        ({"g": one(1), "loss": nn.CrossEntropyLoss(torch.ones(2))}, None, 1),
        ({"g": nn.ParameterDict(one(1)), "sums": one(2)}, None, 1),
        ({"g": nn.ParameterDict(one(1)), "params": one(2) | {"lr": 0.1}}, None, 1),
    ],
)
def test_which_entry_holds_the_weights(registry, state, key, expected):
    assert_same(dict(registry.weights(saved(registry, state), key=key)), one(expected))


def test_an_unclear_entry_lists_the_candidates(registry):
    checkpoint = saved(registry, {"g": mlp(), "d": mlp()})
    with pytest.raises(tk.MismatchError, match="'g', 'd'"):
        registry.weights(checkpoint)
    with pytest.raises(tk.NotFoundError, match="'g', 'd'"):
        registry.weights(checkpoint, key="x")


def test_a_usual_name_under_another_entry_does_not_outrank_a_module(registry):
    checkpoint = saved(registry, {"unet": mlp(), "ema": {"params": mlp().state_dict()}})
    with pytest.raises(tk.MismatchError, match="'unet', 'ema/params'"):
        registry.weights(checkpoint)


def test_weights_reads_nothing_of_the_optimizer(registry):
    model = mlp()
    optimizer = {"state": {0: {"m": torch.randn(100_000)}}, "param_groups": []}
    checkpoint = saved(registry, {"model": model, "optimizer": optimizer})
    max(packs(registry), key=lambda path: path.stat().st_size).unlink()
    assert_same(registry.weights(checkpoint), model.state_dict())
    with pytest.raises(tk.CorruptError, match="run@0 is damaged"):
        registry.load(checkpoint)


def test_dtype_converts_floats_only(registry):
    model = mlp(hidden=3_000_000)
    weights = registry.weights(saved(registry, model), dtype=torch.bfloat16)
    assert_same(weights, model.bfloat16().state_dict())
    assert weights["1.num_batches_tracked"].dtype == torch.int64


def test_load_into_keeps_the_targets_tensors_dtype_and_format(registry):
    model = nn.Sequential(nn.Conv2d(1024, 1024, 3), nn.Linear(5, 5))
    target = nn.Sequential(nn.Conv2d(1024, 1024, 3), nn.Linear(5, 5).double())
    target[0].to(memory_format=torch.channels_last)
    places = [(p.data_ptr(), p.stride(), p.dtype) for p in target.parameters()]
    registry.load_into(target, saved(registry, model))
    assert [(p.data_ptr(), p.stride(), p.dtype) for p in target.parameters()] == places
    assert_same(target.float().state_dict(), model.state_dict())


def test_autograd_notices_a_load(registry):
    model = nn.Linear(2, 2)
    loss = model.weight.square().sum()
    registry.load_into(model, saved(registry, nn.Linear(2, 2)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mismatch_lists_every_difference_and_leaves_the_model_untouched(registry):
    target = mlp(out=5).append(nn.PReLU())
    before = copy.deepcopy(target.state_dict())
    checkpoint = saved(registry, mlp().state_dict() | {"extra": torch.ones(1)})
    with pytest.raises(tk.MismatchError) as raised:
        registry.load_into(target, checkpoint)
    assert str(raised.value).splitlines()[1:5] == [
        "  2.weight: (2, 4) saved, (5, 4) in the model",
        "  2.bias: (2,) saved, (5,) in the model",
        "  3.weight: missing from the checkpoint",
        "  extra: not in the model",
    ]
    with pytest.raises(tk.MismatchError, match=r"2\.weight"):
        registry.load_into(target, checkpoint, strict=False)
    assert_same(target.state_dict(), before)


def test_without_strict_the_names_that_differ_are_returned(registry):
    model, target = mlp(), mlp().append(nn.PReLU())
    checkpoint = saved(registry, model.state_dict() | {"extra": torch.ones(1)})
    report = registry.load_into(target, checkpoint, strict=False)
    assert (report.missing, report.unexpected) == (["3.weight"], ["extra"])
    assert_same(target[:3].state_dict(), model.state_dict())


def test_one_common_prefix_is_bridged_either_way_but_never_swapped(registry):
    model, bare, held = mlp(), mlp(), nn.ModuleDict({"net": mlp()})
    registry.load_into(bare, saved(registry, nn.ModuleDict({"encoder": model}), "held"))
    registry.load_into(held, saved(registry, model))
    assert_same(bare.state_dict(), model.state_dict())
    assert_same(held.net.state_dict(), model.state_dict())
    with pytest.raises(tk.MismatchError):
        registry.load_into(held, "held")


def test_tied_weights_stay_tied_and_need_only_one_name(registry):
    def tied():
        model = nn.Sequential(nn.Embedding(90, 90), nn.Linear(90, 90, bias=False))
        model[1].weight = model[0].weight
        return model

    model = tied()
    for state in (model, {"0.weight": model[0].weight}):
        target = tied()
        assert registry.load_into(target, saved(registry, state)) == ([], [])
        assert target[1].weight is target[0].weight
        assert_same(target.state_dict(), model.state_dict())


def test_views_of_one_storage_in_the_target_are_loaded(registry):
    def overlapping():
        model, whole = nn.Module(), torch.randn(3_000_000)
        model.register_buffer("whole", whole)
        model.register_buffer("tail", whole[1000:])
        model.register_buffer("head", whole[:1000])
        return model

    model, target = overlapping(), overlapping()
    registry.load_into(target, saved(registry, model))
    assert_same(target.state_dict(), model.state_dict())


def test_a_batch_norm_from_before_its_counter_loads_as_in_torch(registry):
    state = mlp().state_dict()
    del state["1.num_batches_tracked"]
    assert registry.load_into(mlp(), saved(registry, dict(state))) == ([], [])
    with pytest.raises(tk.MismatchError, match="num_batches_tracked"):
        registry.load_into(mlp(), saved(registry, state))


class WithExtra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_and_post_hooks_work(registry):
    model, target, calls = WithExtra(2, 2), WithExtra(2, 2), []
    model.extra = {"scale": torch.ones(3), "name": "x"}
    target.register_load_state_dict_post_hook(lambda module, _: calls.append(module.extra["name"]))
    registry.load_into(nn.DataParallel(target), saved(registry, model))
    assert_same(target.state_dict(), model.state_dict())
    assert calls == ["x"]


def renaming():
    def hook(module, state, prefix, *_):
        if f"{prefix}gamma" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma") * 2

    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_load_state_dict_pre_hook(hook)
    return nn.DataParallel(model)


def test_a_pre_hook_may_rename_and_transform(registry):
    target = renaming()
    checkpoint = saved(registry, {"0.gamma": torch.ones(2, 2), "0.bias": torch.zeros(2)})
    assert registry.load_into(target, checkpoint) == ([], [])
    assert target.module[0].weight.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("name", ["0.other", "0.weight"])
def test_a_model_with_hooks_is_untouched_by_a_mismatch_too(registry, name):
    target = renaming()
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(tk.MismatchError, match=name):
        registry.load_into(target, saved(registry, {name: torch.ones(3), "0.bias": torch.zeros(2)}))
    assert_same(target.state_dict(), before)


def test_lazy_and_parametrized_modules_load(registry):
    model, lazy = nn.Linear(3, 2), nn.LazyLinear(2)
    registry.load_into(lazy, saved(registry, model))
    assert_same(lazy.state_dict(), model.state_dict())
    for parametrize in (nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm):
        model, target = parametrize(nn.Linear(3, 2)), parametrize(nn.Linear(3, 2))
        registry.load_into(target, saved(registry, model))
        assert_same(target.state_dict(), model.state_dict())


def test_a_model_on_the_meta_device_is_refused(registry):
    with pytest.raises(tk.InvalidInputError, match="to_empty"):
        registry.load_into(nn.Linear(2, 2, device="meta"), saved(registry, nn.Linear(2, 2)))


def test_a_damaged_blob_is_an_error_and_the_next_save_heals_it(registry):
    model = nn.Linear(100, 100, bias=False)
    first = saved(registry, model)
    flip_a_bit(packs(registry)[0])
    with pytest.raises(tk.CorruptError, match="checksum"):
        registry.load_into(nn.Linear(100, 100, bias=False), first)
    saved(registry, model, step=1)
    assert_same(registry.weights(first), model.state_dict())


def test_a_blob_whose_pack_has_vanished_is_written_again(registry):
    model = nn.Linear(100, 100)
    saved(registry, model)
    packs(registry)[0].unlink()
    assert_same(registry.weights(saved(registry, model, step=1)), model.state_dict())


def test_the_safetensors_stream_is_a_file_that_safetensors_reads_at_any_cut(registry):
    model = nn.DataParallel(mlp(hidden=2_000_000))
    model.module.register_buffer("flags", torch.tensor([True, False, True]))
    file = SafetensorsFile(open_stored(backend_of(registry), saved(registry, model)))
    whole = b"".join(file.chunks())
    assert len(whole) == file.size
    loaded = parse_safetensors(whole)
    assert_same(sorted(loaded.items()), sorted(model.module.state_dict().items()))
    for start, stop in [(0, 5), (3, 2000), (4_000_001, 41_000_003), (file.size - 7, file.size)]:
        assert b"".join(file.chunks(start, stop)) == whole[start:stop]


def test_the_three_cuda_failures_are_told_apart():
    assert "CPU build" in cuda_problem(0, built=False, gpus=0)
    assert "sees no GPU" in cuda_problem(0, built=True, gpus=0)
    assert "0 to 1" in cuda_problem(2, built=True, gpus=2)
    assert cuda_problem(1, built=True, gpus=2) is None


@pytest.mark.parametrize("device", ["cuda:256", "gpu", "cuda:x", "cuda:-1", None])
def test_a_bad_device_fails_before_anything_is_read(registry, device):
    with pytest.raises(tk.DeviceError):
        registry.weights("nothing", device=device)


def test_tensor_summary_and_diff_give_the_figures_worked_out_by_hand(registry):
    odd = torch.tensor([1, 3, float("nan"), float("inf")], dtype=torch.bfloat16)
    a = {"w": torch.tensor([3.0, 4.0]), "odd": odd, "old": torch.ones(1), "s": torch.ones(2)}
    b = {"w": torch.tensor([3.0, 5.0]), "odd": odd, "new": torch.ones(()), "s": torch.ones(3)}
    for step, state in enumerate((a, {f"module.{name}": b[name] for name in b})):
        config = {"lr": step, "same": 1, "api_key": f"k{step}"}
        with registry.start_run("r", resume=True, config=config) as run:
            run.save(state, step=step)
    summary = registry.tensor_summary("r", "odd")
    assert (summary.nan, summary.infinite, summary.mean, summary.std) == (1, 1, 2, 1)
    assert (summary.counts[0], summary.counts[-1], sum(summary.counts)) == (1, 1, 2)
    diff = registry.diff("r@0", "r@1")
    changes = {each.name: each.change for each in diff.tensors}
    assert changes == {
        "w": "changed",
        "odd": "same",
        "old": "removed",
        "s": "reshaped",
        "new": "added",
    }
    assert (diff.tensors[0].distance, diff.tensors[0].relative) == (1, 0.2)
    assert diff.config == {"lr": (0, 1)}


def test_skip_leaves_a_replaced_head_alone(registry):
    def net(classes):
        return nn.ModuleDict({"fc1": nn.Linear(4, classes), "fc10": nn.Linear(3, 4)})

    source, model = net(2), net(5)
    checkpoint, head = saved(registry, source), copy.deepcopy(model.fc1.state_dict())
    with pytest.raises(tk.MismatchError, match="skip="):
        registry.load_into(model, checkpoint, strict=False)
    for wrong in ("fc2", [""], 3):
        with pytest.raises(tk.InvalidInputError, match="`skip`"):
            registry.load_into(model, checkpoint, skip=wrong)
    for skip in ("fc1", ["fc1."], iter(["fc1.weight", "fc1.bias"])):
        nn.init.zeros_(model.fc10.weight)
        assert registry.load_into(model, checkpoint, skip=skip) == ([], [])
        assert_same(model.fc10.state_dict(), source.fc10.state_dict())
        assert_same(model.fc1.state_dict(), head)
