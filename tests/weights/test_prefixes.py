import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import tensorkeep as tk
from tests.states import assert_same, saved


@pytest.mark.parametrize(
    ("keys", "strip", "expected"),
    [
        (["module._orig_mod.conv.weight"], (), ["conv.weight"]),
        (["_orig_mod.module.conv.weight"], (), ["conv.weight"]),
        (["encoder._orig_mod.fc.bias"], (), ["encoder.fc.bias"]),
        (["_fsdp_wrapped_module.a._checkpoint_wrapped_module.w"], (), ["a.w"]),
        (
            ["attn_module.weight", "head.module.bias"],
            (),
            ["attn_module.weight", "head.module.bias"],
        ),
        (["module.w", "b"], (), ["module.w", "b"]),
        (["module.module.w", "module.module.b"], (), ["w", "b"]),
        (["n_averaged", "module.w"], (), ["w"]),
        (["module.n_averaged", "module.module.w"], (), ["w"]),
        (["n_averaged", "w"], (), ["n_averaged", "w"]),
        (["n_averaged"], (), ["n_averaged"]),
        (["module", "_orig_mod"], (), ["module", "_orig_mod"]),
        (["model.w", "loss.w"], ["model."], ["w", "loss.w"]),
        (["model.w"], "model.", ["w"]),
        (["model.module.w"], ["model."], ["w"]),
        (["module.model.w"], ["model."], ["w"]),
        (["module.model.w"], ["module.model."], ["w"]),
        (["module.w", "b"], ["module."], ["w", "b"]),
        ([], (), []),
    ],
)
def test_names_alone(keys, strip, expected):
    assert list(tk.normalize(dict.fromkeys(keys), strip)) == expected


@pytest.mark.parametrize(("other", "strip"), [("module.w", ["module."]), ("_orig_mod.w", [])])
def test_two_keys_never_become_one(other, strip):
    with pytest.raises(tk.MismatchError, match=f"'{other}' and 'w'"):
        tk.normalize({other: 1, "w": 2}, strip)


segments = st.sampled_from(["a", "b", "0", "module", "attn_module", "modules", "_orig_mods"])
hidden = st.lists(
    st.sampled_from(["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]), max_size=2
)


@given(st.lists(st.lists(segments, min_size=1, max_size=4), unique_by=tuple), st.data())
def test_any_wrapping_is_undone_and_order_is_kept(paths, data):
    paths = [*paths, ["own"]]
    outer = ["module"] * data.draw(st.integers(0, 2))
    wrapped = {
        ".".join(s for segment in outer + path for s in [*data.draw(hidden), segment]): index
        for index, path in enumerate(paths)
    }
    result = tk.normalize(wrapped)
    assert list(result.items()) == [(".".join(path), index) for index, path in enumerate(paths)]
    assert tk.normalize(result) == result


@given(st.sets(st.lists(segments | st.just("_orig_mod"), min_size=1, max_size=3).map(".".join)))
def test_no_value_is_lost_silently(keys):
    try:
        result = tk.normalize({key: key for key in keys}, ["a."])
    except tk.MismatchError as error:
        assert sum(repr(key) in str(error) for key in keys) >= 2
    else:
        assert set(result.values()) == keys


class Net(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.encoder = wrap(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
        self.module = nn.Linear(4, 2)


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPINGS = {
    "bare": Net,
    "parallel": lambda: nn.DataParallel(Net()),
    "parallel, compiled": lambda: nn.DataParallel(compiled(Net())),
    "compiled, parallel": lambda: compiled(nn.DataParallel(Net())),
    "parallel inside": lambda: Net(nn.DataParallel),
    "compiled inside": lambda: Net(compiled),
    "checkpointed": lambda: nn.DataParallel(Net(checkpoint_wrapper)),
    "averaged": lambda: AveragedModel(nn.DataParallel(Net())),
}


@pytest.mark.parametrize("source", WRAPPINGS)
def test_a_live_modules_wrappers_are_found_by_type(registry, source):
    model, bare = WRAPPINGS[source](), Net().state_dict()
    checkpoint = saved(registry, model)
    weights = registry.weights(checkpoint)
    assert list(weights) == list(bare)
    assert weights._metadata == bare._metadata
    assert list(registry.load(checkpoint)) == list(model.state_dict())
    for target in (build() for build in WRAPPINGS.values()):
        assert registry.load_into(target, checkpoint) == ([], [])
        assert_same(list(target.parameters()), list(model.parameters()))


def test_a_child_that_is_merely_named_module_keeps_its_name(registry):
    model, target = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    assert list(registry.weights(saved(registry, model))) == ["module.weight", "module.bias"]
    registry.load_into(target, saved(registry, model.state_dict()))
    assert_same(target.state_dict(), model.state_dict())


def test_an_averaged_model_gets_its_count_back(registry):
    averaged, target = AveragedModel(Net()), AveragedModel(Net())
    for _ in range(3):
        averaged.update_parameters(Net())
    registry.load_into(target, saved(registry, averaged))
    assert target.n_averaged == 3
