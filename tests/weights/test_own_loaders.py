"""Modules that save or load by code of their own, and tensors that are not plain."""

import copy

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.api.trainings import WIDTH, Phase, four_bit_layer, int8_layer
from tests.states import assert_same, flip_a_bit, packs, saved
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("ignore")


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.scale = torch.rand(1)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = self.scale


class Quiet(Scaled):
    def _load_from_state_dict(self, state, prefix, *others):
        del state[f"{prefix}scale"]
        super()._load_from_state_dict(state, prefix, *others)


@pytest.mark.parametrize("layer", [lambda _: Scaled(), lambda _: Quiet(), four_bit_layer])
def test_a_key_that_a_layer_saves_and_does_not_load_is_a_mismatch(registry, layer):
    source, model = (nn.Sequential(nn.Linear(2, 2), layer(seed)) for seed in (0, 1))
    checkpoint, before = saved(registry, source), copy.deepcopy(model.state_dict())
    with pytest.raises(tk.MismatchError, match=r"1\.(scale|weight\.absmax): its layer saves it"):
        registry.load_into(model, checkpoint)
    assert_same(model.state_dict(), before)
    assert {"1.scale", "1.weight.absmax"} & {
        *registry.load_into(model, checkpoint, strict=False)[1]
    }


class WithPhase(nn.Linear):
    phase = Phase.RISE

    def get_extra_state(self):
        return {"phase": self.phase}

    def set_extra_state(self, state):
        self.phase = state["phase"]


def test_a_hook_that_raises_leaves_weights_extra_state_and_lazy_layers_as_they_were(registry):
    def refuse(*_):
        raise KeyError("no")

    source = nn.Sequential(WithPhase(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(WithPhase(2, 2), nn.LazyLinear(2), nn.Linear(2, 2))
    source[0].phase = Phase.FALL
    checkpoint, before = saved(registry, source), copy.deepcopy(model[::2].state_dict())
    with model[2].register_load_state_dict_post_hook(refuse), pytest.raises(tk.MismatchError):
        registry.load_into(model, checkpoint)
    assert_same(model[::2].state_dict(), before)
    assert model[1].has_uninitialized_params()
    registry.load_into(model, checkpoint)
    assert_same(model.state_dict(), source.state_dict())


def test_damage_leaves_a_model_with_hooks_untouched(registry):
    source, model = (nn.Sequential(WithPhase(2, 2), nn.Linear(300, 300)) for _ in range(2))
    checkpoint, before = saved(registry, source), copy.deepcopy(model.state_dict())
    flip_a_bit(max(packs(registry), key=lambda path: path.stat().st_size), 100_000)
    with pytest.raises(tk.CorruptError):
        registry.load_into(model, checkpoint)
    assert_same(model.state_dict(), before)


def test_a_tie_cannot_take_two_different_tensors(registry):
    source, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    model[1].weight = model[0].weight
    with pytest.raises(tk.MismatchError, match=r"0\.weight and 1\.weight: tied in the model"):
        registry.load_into(model, saved(registry, source))
    source[1].weight.data.copy_(source[0].weight)
    registry.load_into(model, saved(registry, source))
    assert_same(model.state_dict(), source.state_dict())


def test_the_advice_for_a_meta_model_names_the_buffers_that_no_checkpoint_holds(registry):
    model = nn.Sequential(nn.Linear(2, 2, device="meta"))
    model[0].register_buffer("inv_freq", torch.ones(2, device="meta"), persistent=False)
    checkpoint = saved(registry, {"model": nn.Sequential(nn.Linear(2, 2))})
    with pytest.raises(tk.InvalidInputError, match=r"to_empty.*garbage.*buffers.*: 0\.inv_freq"):
        registry.load_into(model, checkpoint)
    with registry.start_run("other") as run, pytest.raises(tk.InvalidInputError, match="meta"):
        run.restore({"model": model.state_dict()}, checkpoint)


def test_quantized_weights_load_compare_and_export(registry, tmp_path):
    needs("torchao", "0.16")  # It names the parts of a tensor as that does.
    source, model, batch = int8_layer(), int8_layer(), torch.randn(WIDTH)
    checkpoint, other = saved(registry, source), saved(registry, model, step=1)
    changes = {each.name: each.change for each in registry.diff(checkpoint, other).tensors}
    assert changes["0.weight.qdata"] == "changed"
    assert registry.load_into(model, checkpoint) == ([], [])
    assert_same(model(batch), source(batch))
    assert_same(registry.weights(checkpoint)["0.weight"]["qdata"], source[0].weight.qdata)
    exported = torch.load(registry.export(checkpoint, tmp_path / "model.pt"), weights_only=True)
    registry.load_into(model := int8_layer(), saved(registry, exported, step=2))
    assert_same(model(batch), source(batch))
    with pytest.raises(tk.InvalidInputError, match=r"Export it as \.pt"):
        registry.export(checkpoint, tmp_path / "model.safetensors")
    with pytest.raises(tk.MismatchError, match=r"Int8Tensor saved, a Parameter in the model"):
        registry.load_into(nn.Sequential(nn.Linear(WIDTH, WIDTH)), checkpoint)
