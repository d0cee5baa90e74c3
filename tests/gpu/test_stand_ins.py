"""The CUDA paths with stand-ins, which show the calls made, and nothing of a real device."""

import ctypes
import mmap
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import tensorkeep as tk
from tensorkeep import cuda_events
from tensorkeep.evaluate.inference import _safe_dtype
from tensorkeep.weights import host_memory
from tensorkeep.weights.save import staging_buffer

SECOND = torch.device("cuda:1")
ASSERT = "CUDA error: device-side assert triggered"


@pytest.fixture
def cuda(monkeypatch):
    """`calls` has each call's name, with the GPU that was current."""
    state = SimpleNamespace(calls=[], current=0, failure=0)

    @contextmanager
    def device(chosen):
        before, state.current = state.current, getattr(chosen, "index", chosen)
        yield
        state.current = before

    def call(name):
        return lambda *_, **__: state.calls.append((name, state.current)) or state.failure

    runtime = SimpleNamespace(cudaHostRegister=call("pin"), cudaHostUnregister=call("unpin"))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    state.call = call
    return state


def test_pinning_uses_the_gpu_in_use(cuda):
    host_memory.allocate(100, pinned_for=SECOND)
    assert cuda.calls == [("pin", 1), ("unpin", 1)]


def test_memory_that_cannot_be_pinned_is_used_as_it_is(cuda, monkeypatch, caplog):
    monkeypatch.setattr(torch, "ones", cuda.call("launch"))
    cuda.failure = 2
    assert host_memory.allocate(100, pinned_for=SECOND).fill_(1).sum() == 100
    assert cuda.calls == [("pin", 1), ("launch", 1)]
    assert "Cannot pin 100 B" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can wipe memory at a fork")
def test_a_forked_worker_gets_none_of_the_pinned_pages(cuda):
    buffer = host_memory.allocate(mmap.PAGESIZE, pinned_for=SECOND).fill_(7)
    address = buffer.data_ptr()
    if not (child := os.fork()):
        os._exit(ctypes.string_at(address, 1)[0])
    assert (os.waitpid(child, 0)[1], buffer[0]) == (0, 7)


def test_a_state_that_keeps_growing_a_little_gets_a_new_buffer_once(registry, monkeypatch):
    sizes, allocate = [], staging_buffer.allocate
    monkeypatch.setattr(
        staging_buffer, "allocate", lambda size, **how: sizes.append(size) or allocate(size, **how)
    )
    with registry.start_run("r") as run:
        for step in range(1, 5):
            run.save({"log": torch.ones(step * 10_000)}, step=step)
    assert len(sizes) == 2


def test_an_event_is_looked_at_on_its_gpu_and_outside_other_threads_captures(cuda, monkeypatch):
    modes = [0]

    def exchange(pointer):
        modes.append(pointer._obj.value)
        pointer._obj.value = modes[-2]

    monkeypatch.setattr(cuda_events, "_exchange_capture_mode", lambda: exchange)
    event = SimpleNamespace(query=cuda.call("query"), synchronize=cuda.call("wait"))
    cuda_events.Arrival(event, SECOND).wait()
    assert (cuda.calls, modes) == ([("query", 1), ("wait", 1)], [0, 2, 0])


def _fault(*_, **__):
    raise RuntimeError(ASSERT)


@pytest.mark.parametrize("size", [1, 3])
def test_a_fault_of_the_gpu_is_not_reported_as_a_bad_value(size):
    class Broken(torch.Tensor):
        is_cuda, to = True, _fault

    with pytest.raises(RuntimeError, match=ASSERT):
        tk.Stats().update({"loss": torch.ones(size).as_subclass(Broken)})


def test_after_a_fault_of_the_gpu_the_other_values_are_written(registry, monkeypatch, caplog):
    class OnGpu(torch.Tensor):
        is_cuda = True

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=_fault))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    with registry.start_run("r") as run:
        run.log({"loss": torch.ones(1).as_subclass(OnGpu), "lr": 0.5}, step=4)
    assert (registry.run("r").status, registry.run("r").metrics) == ("finished", {"lr": 0.5})
    assert f"lost from step 4: {ASSERT}" in caplog.text


def test_cuda_starts_before_its_generators_are_restored(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
    state = tk.RandomState().state_dict()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("init", "set_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, cuda.call(name))
    tk.RandomState().load_state_dict(state)
    assert [name for name, _ in cuda.calls] == ["init", "set_rng_state_all"]


@pytest.mark.parametrize(
    ("weights", "capability", "chosen"),
    [
        (torch.float32, (8, 0), torch.bfloat16),
        (torch.float16, (9, 0), torch.float16),
        (torch.float32, (7, 5), torch.float16),
        (torch.bfloat16, (7, 5), torch.bfloat16),
    ],
)
def test_bare_amp_is_bfloat16_where_that_suits(monkeypatch, weights, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert _safe_dtype(torch.nn.Linear(1, 1, dtype=weights), SECOND) is chosen
