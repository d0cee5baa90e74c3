"""Saving from a GPU and loading onto it: `python -m benchmarks.gpu`.

It needs only the light install, and downloads nothing. `--device cpu` tries the benchmark itself.
"""

import argparse
import re
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import tensorkeep as tk
from benchmarks import peers, speed
from benchmarks.measuring import Timings, interleaved, now, settle, table
from benchmarks.workloads import linear_layers


def extra_on_gpu(action):
    if not torch.cuda.is_initialized():
        action()
        return "no GPU"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return f"{(torch.cuda.max_memory_allocated() - before) / 1e6:,.0f} MB"


class OwnMemory(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        status = Path("/proc/self/smaps").read_text()
        return 1024 * sum(map(int, re.findall(r"Private_Dirty: +(\d+)", status)))


def in_forked_worker():
    (size,) = torch.utils.data.DataLoader(
        OwnMemory(), None, num_workers=1, multiprocessing_context="fork"
    )
    return size


def loads(work, registry, folder, device, rounds):
    safetensors.torch.save_file(work.tensors(), folder / "model.safetensors")

    def with_safetensors():
        weights = safetensors.torch.load_file(folder / "model.safetensors", device=str(device))
        work.model.load_state_dict(weights)

    ways = {"tensorkeep": lambda: registry.load_into(work.model, "bench")}
    ways["safetensors"] = with_safetensors
    expected, times = {name: each.cpu().clone() for name, each in work.tensors().items()}, Timings()
    for number, name in interleaved(ways, rounds):
        work.step()
        settle()
        start = now()
        ways[name]()
        if number >= 0:
            times[name].append(now() - start)
        assert all(torch.equal(each.cpu(), expected[key]) for key, each in work.tensors().items())
    rows = [[name, times.cell(name), extra_on_gpu(way)] for name, way in ways.items()]
    table("Loading onto the device", ["", "warm cache, s", "extra memory on the GPU"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=96, help="of 17 MB each")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    device = tk.pick_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU, and no GPU"
    print(f"{name}, torch {torch.__version__}")
    work = linear_layers(options.layers, device)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # `now` waits for the GPU, so "training waits" includes the stall of the training's stream.
        kinds = peers.TensorkeepUnmirrored, peers.PlainCopy, peers.Dcp
        speed.saves(work, folder, kinds, options.rounds)
        registry, before = tk.Registry(folder / "registry", mlflow=False), in_forked_worker()
        with registry.start_run("bench") as run:
            saving = extra_on_gpu(lambda: run.save(work.state(), step=0).result())
            forked = f"{(in_forked_worker() - before) / 1e6:,.0f} MB"
        columns = ["on the GPU", "in a worker that is forked after it"]
        table("Extra memory of a save", columns, [[saving, forked]])
        loads(work, registry, folder, device, options.rounds)


if __name__ == "__main__":
    main()
