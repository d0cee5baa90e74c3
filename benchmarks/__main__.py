"""tensorkeep against other ways of saving a checkpoint: `python -m benchmarks [PART ...]`."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "ERROR"}
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import torch

from benchmarks import peers, space, speed, workloads
from benchmarks.chart import draw
from benchmarks.measuring import Targets, table

OURS, SYNCED, SAFE = "tensorkeep", peers.TorchSaveSynced.name, peers.SafetensorsSynced.name
FEW = ["tensorkeep", "safetensors", "torch.load"]


def main_work(options, folder, targets):
    work = workloads.distilgpt2()
    copied = speed.save_memory(peers.Tensorkeep, work, folder)
    streamed = speed.save_memory(peers.TensorkeepStreaming, work, folder)
    blocked, durable = speed.saves(work, folder, speed.ALL, options.rounds)
    warm, cold, loaded = speed.loads(work, folder, options.rounds)
    for what, timings, limits in [
        (
            "save blocks",
            blocked,
            {peers.Dcp.name: 1, peers.PlainCopy.name: 1.5, "torch.save": 0.25},
        ),
        ("until durable", durable, {SYNCED: 0.7, SAFE: 1}),
        ("warm load_into", warm, {"safetensors": 1.1, "torch.load": 0.2}),
        ("cold load_into", cold, {"safetensors": 1.1}),
    ]:
        for peer, limit in limits.items():
            targets.add(
                f"{what}, against {peer}", timings.median(OURS) / timings.median(peer), limit
            )
    targets.add(
        f"extra memory of save: {copied / 1e6:.0f} MB, in copies of the state to two decimals",
        round(copied / work.size, 2),
        1,
    )
    targets.add("extra memory of save(background=False)", streamed / 1e6, 100, "MB")
    targets.add("extra memory of load_into", loaded / 1e6, 100, "MB")
    targets.add("log of five values", speed.logging_cost(folder) * 1e6, 50, "µs")
    panels = {"Training waits": blocked, "Until durable": durable, "Loading weights, warm": warm}
    draw(panels, f"distilgpt2 with AdamW, {work.size / 1e6:.0f} MB", options.chart)


def linear_work(options, folder, targets):
    warm, _, _ = speed.loads(workloads.linear_layers(24), folder, options.rounds, FEW)
    ratio = warm.median(OURS) / warm.median("safetensors")
    targets.add("24 linear layers: warm load_into, against safetensors", ratio, 1.1)


def other_work(options, folder, targets):
    for build in (workloads.resnet50, lambda: workloads.resnet50(10)):
        work = build()
        speed.saves(work, folder, speed.MAIN, min(options.rounds, 3))
        speed.loads(work, folder, min(options.rounds, 3), FEW)


def frozen_work(options, folder, targets):
    work = workloads.frozen_resnet50()
    speed.saves(work, folder, speed.MAIN, options.rounds)
    space.frozen(work, folder, targets)


def small_work(options, folder, targets):
    work = workloads.small_tensors()
    blocked, durable = speed.saves(work, folder, speed.MAIN, options.rounds)
    warm, _, _ = speed.loads(work, folder, options.rounds, FEW)
    for what, ours, theirs in [
        ("save blocks, against torch.save", blocked.median(OURS), blocked.median("torch.save")),
        ("until durable, against torch.save", durable.median(OURS), blocked.median("torch.save")),
        (f"until durable, against {SYNCED}", durable.median(OURS), durable.median(SYNCED)),
        ("warm load_into, against torch.load", warm.median(OURS), warm.median("torch.load")),
    ]:
        targets.add(f"10,000 tensors: {what}", ours / theirs, 1)
    ratio = warm.median(OURS) / warm.median("safetensors")
    targets.add("10,000 tensors: warm load_into, against safetensors", ratio, 1.1)


def training(options, folder, targets):
    overhead = speed.training_overhead(workloads.distilgpt2(), folder, min(options.rounds, 3))
    ours = overhead.pop(OURS)
    best = min(overhead, key=overhead.get)
    targets.add(
        f"overhead of a save every 10 s; the best peer is {best}", ours, overhead[best], "s"
    )


def disk(options, folder, targets):
    space.fifteen(workloads.distilgpt2(), folder, targets)


PARTS = {
    "main": main_work,
    "linear": linear_work,
    "other": other_work,
    "frozen": frozen_work,
    "small": small_work,
    "training": training,
    "disk": disk,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to measure")
    parser.add_argument("--chart", type=Path, default=Path("build/performance.png"))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{platform.machine()}, {os.cpu_count()} cores, {device}, torch {torch.__version__}")
    targets = Targets()
    options.folder.mkdir(exist_ok=True)
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as folder:
            PARTS[part](options, Path(folder), targets)
    table("Targets", ["", "measured", "target", ""], targets)


main()
