"""These need a GPU, which CI does not have."""

import copy

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.states import assert_same, saved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def big():
    return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)), nn.LayerNorm(16)).cuda()


@pytest.mark.parametrize("background", [True, False])
def test_the_copy_is_ordered_between_the_steps_around_it(registry, background):
    model = big()
    with registry.start_run("r") as run, torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        for parameter in model.parameters():
            parameter.fill_(1)
        run.save(model, step=0, background=background)
        for parameter in model.parameters():
            parameter.fill_(2)
    for tensor in registry.weights("r").values():
        assert tensor.device.type == "cpu"
        assert (tensor == 1).all()


def test_loading_makes_no_second_copy_on_the_gpu(registry):
    model, target = big(), big()
    checkpoint = saved(registry, model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    registry.load_into(target, checkpoint)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20
    assert_same(target.state_dict(), model.state_dict())


def test_weights_arrive_on_the_device_in_the_dtype(registry):
    model = big()
    weights = registry.weights(saved(registry, model), device="auto", dtype=torch.float16)
    assert all(tensor.is_cuda for tensor in weights.values())
    assert_same(weights, copy.deepcopy(model).half().state_dict())


def test_log_does_not_wait_for_the_gpu(registry):
    loss = torch.tensor(0.5, device="cuda")
    with registry.start_run("r") as run:
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.log({"loss": loss}, step=0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        loss.zero_()
        assert run.stats["loss"].mean == 0.5
    assert registry.history("r", "loss") == [(0, 0.5)]


def test_an_index_past_the_last_gpu_is_refused():
    with pytest.raises(tk.DeviceError, match="no GPU with index"):
        tk.pick_device(f"cuda:{torch.cuda.device_count()}")
