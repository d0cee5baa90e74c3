"""How long saves, loads and logging take, and how much memory they need."""

import shutil
import time

import torch

import tensorkeep as tk
from benchmarks import peers
from benchmarks.measuring import Timings, extra_memory, interleaved, now, settle, table

MAIN = (peers.Tensorkeep, peers.TorchSave, peers.TorchSaveSynced, peers.SafetensorsSynced)
ALL = (
    *(peers.Tensorkeep, peers.TensorkeepStreaming, peers.TorchSave, peers.TorchSaveSynced),
    *(peers.Safetensors, peers.SafetensorsSynced, peers.Dcp, peers.Mlflow),
    *(peers.PlainCopy, peers.PlainWrite),
)


def saves(workload, folder, kinds, rounds):
    savers = {kind.name: kind(workload, folder / kind.__name__) for kind in kinds}
    blocked, durable, first = Timings(), Timings(), {}
    for number, name in interleaved(savers, rounds):
        saver = savers[name]
        if isinstance(saver, peers.Tensorkeep):
            workload.step()  # Else deduplication would leave it nothing to write.
        settle()
        start = now()
        saver.save()
        returned = now()
        saver.finish()
        first.setdefault(name, f"{returned - start:.3f}")
        if number >= 0:
            blocked[name].append(returned - start)
            if saver.durable:
                durable[name].append(now() - start)
        saver.clean()
    for saver in savers.values():
        saver.close()
    table(
        f"Saving {workload.name}, {workload.size / 1e6:.0f} MB",
        ["", "training waits, s", "until durable, s", "the first save's wait, s"],
        [[name, blocked.cell(name), durable.cell(name), first[name]] for name in savers],
    )
    return blocked, durable


def loads(workload, folder, rounds, only=None):
    loaders = peers.loaders(workload, folder / "loads")
    names = only or list(loaders)
    warm, cold = Timings(), Timings()
    for number, name in interleaved(names, rounds):
        place, load = loaders[name]
        peers.evict(place)
        for timings in (cold, warm):
            settle()
            start = now()
            load()
            if number >= 0:
                timings[name].append(now() - start)
    memory = extra_memory(loaders["tensorkeep"][1])
    shutil.rmtree(folder / "loads")
    table(
        f"Loading the weights of {workload.name} into the model",
        ["", "warm cache, s", "cold cache, s"],
        [[name, warm.cell(name), cold.cell(name)] for name in names],
    )
    return warm, cold, memory


def save_memory(kind, workload, folder):
    """Over a run's first three saves, with the modules that they need imported before."""
    saver = kind(workload, folder / "memory")
    saver.run.save({"w": torch.ones(1)}, step=0, background=False)

    def three_saves():
        for _ in range(3):
            saver.save()
            saver.finish()

    memory = extra_memory(three_saves)
    saver.close()
    return memory


def logging_cost(folder, calls=20_000):
    """Seconds per call, the background writing that competes with it included."""
    metrics = dict.fromkeys(("loss", "accuracy", "lr", "norm", "tokens"), 0.5)
    with tk.Registry(folder / "log").start_run("bench") as run:
        start = time.perf_counter()
        for step in range(calls):
            run.log(metrics, step=step)
        return (time.perf_counter() - start) / calls


def training_overhead(workload, folder, rounds):
    """One save, then ten seconds' worth of steps, against the same steps with no save."""
    kinds = (
        peers.Tensorkeep,
        peers.TorchSave,
        peers.Safetensors,
        peers.SafetensorsSynced,
        peers.Dcp,
    )
    savers = {kind.name: kind(workload, folder / kind.__name__) for kind in kinds}
    for saver in savers.values():
        saver.save()
        saver.finish()
    steps, start = 0, now()
    while now() - start < 10:
        workload.step()
        steps += 1
    wall = Timings()
    names = ["no save", *savers]
    for number, name in interleaved(names, rounds):
        if number < 0:
            continue
        if saver := savers.get(name):
            saver.clean()
        settle()
        start = now()
        if saver:
            saver.save()
        for _ in range(steps):
            workload.step()
        if saver:
            saver.finish()
        wall[name].append(now() - start)
    for saver in savers.values():
        saver.close()
    overhead = {name: wall.median(name) - wall.median("no save") for name in savers}
    table(
        f"Training {workload.name} for {steps} steps after a save",
        ["", "wall time, s", "overhead, s"],
        [
            [name, wall.cell(name), f"{overhead[name]:.2f}" if name in savers else ""]
            for name in names
        ],
    )
    return overhead
