"""Two ranks save an FSDP2 model and its AdamW state: `python -m benchmarks.distributed`."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk
from benchmarks.measuring import Timings, extra_memory, interleaved, now, settle, table
from tensorkeep.integrations.dcp import RegistryWriter

RANKS = 2
WIDTH = 2048
BASELINE = "dcp.save"


def build(layers):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    moments = (
        state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
    )
    shards = [tensor.detach().to_local() for tensor in (*model.parameters(), *moments)]
    for shard in shards:
        shard.normal_()
    return model, optimizer, shards


def largest(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return max(values)


def measure(rank, folder, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model, optimizer, shards = build(options.layers)
    state, steps = {"model": model, "optimizer": optimizer}, itertools.count()
    for_dcp = dict(zip(state, get_state_dict(model, optimizer), strict=True))
    run = tk.Registry(folder / "registry", mlflow=False).start_run("run", distributed=True)

    def to_files():
        dcp.save(for_dcp, storage_writer=dcp.FileSystemWriter(folder / "dcp", sync_files=True))

    def to_registry():
        dcp.save(for_dcp, storage_writer=RegistryWriter(run, step=next(steps)))

    ways = {
        BASELINE: to_files,
        "run.save": lambda: run.save(state, step=next(steps)),
        "run.save(background=False)": lambda: run.save(state, step=next(steps), background=False),
        "dcp.save with RegistryWriter": to_registry,
    }
    stalled, durable, memory = Timings(), Timings(), {}

    def timed(name):
        started = now()
        future = ways[name]()
        returned = now()
        if future:
            future.result()
        return returned - started, now() - started

    for number, name in interleaved(ways, options.rounds):
        for shard in shards:
            shard.add_(1)  # So that nothing is stored already.
        if rank == 0:
            shutil.rmtree(folder / "dcp", ignore_errors=True)
        settle()
        dist.barrier()
        if number < 0:
            memory[name] = largest(extra_memory(lambda name=name: timed(name)))
        else:
            for timings, seconds in zip((stalled, durable), timed(name), strict=True):
                timings[name].append(largest(seconds))
    run.close()
    if rank == 0:
        report(ways, stalled, durable, memory, sum(shard.nbytes for shard in shards))
    dist.destroy_process_group()


def report(names, stalled, durable, memory, share):
    table(
        f"A sharded save of {RANKS * share / 1e6:.0f} MB by {RANKS} ranks: the slower rank's "
        "seconds, as median (range), and the larger rank's memory",
        [
            "way",
            "training waits",
            "durable after",
            f"against {BASELINE}",
            "extra MB",
            "of its share",
        ],
        [
            (
                f"`{name}`",
                stalled.cell(name),
                durable.cell(name),
                f"{durable.median(name) / durable.median(BASELINE):.2f}×",
                f"{memory[name] / 1e6:.0f}",
                f"{memory[name] / share:.2f}×",
            )
            for name in names
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="each makes 50 MB of state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.multiprocessing.spawn(measure, (Path(folder).resolve(), options), RANKS)


if __name__ == "__main__":
    main()
