"""Deltas on the wire against whole blocks, at 1 Gbit/s and on loopback: python -m benchmarks.wire

Each link is the loopback of a network namespace of its own, so this needs `unshare`, `ip` and `tc`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["TENSORKEEP_SHARED_STORE"] = "off"

import psutil
import torch

import tensorkeep as tk
from benchmarks.measuring import Targets, Timings, interleaved, now, settle, table
from tests.server.serving import Server

APART = 20
SLOW, FAST = "1 Gbit/s", "loopback"
LINKS = {
    SLOW: "ip link set lo up mtu 1500 && "
    "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 20ms",
    FAST: "ip link set lo up",
}
OURS, PEER = "the defaults", "TENSORKEEP_DELTAS=off"
WAYS = {OURS: "", PEER: "off"}


def train(folder, first):
    """Two checkpoints of bf16 weights, APART steps of AdamW apart."""
    from benchmarks.workloads import distilgpt2

    work = distilgpt2()
    with tk.Registry(folder / "registry", mlflow=False).start_run("r") as run:
        for step in range(2, first + APART + 1):  # The workload has taken one step.
            work.step()
            if step in (first, first + APART):
                weights = {n: p.detach().bfloat16().cpu() for n, p in work.model.named_parameters()}
                run.save(weights, step=step).result()


def module_like(weights):
    root = torch.nn.Module()
    for name, tensor in weights.items():
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(last, torch.zeros_like(tensor))
    return root


def cpu_seconds(server):
    return time.process_time() + sum(psutil.Process(server.process.pid).cpu_times()[:2])


def loads(folder, rounds):
    """An evaluator that has loaded one checkpoint starts again, and loads the next."""
    registry = tk.Registry(folder / "registry", mlflow=False)
    earlier, later = registry.checkpoints("r")[:2]
    expected = registry.load(later)
    model, seconds, cpu, moved = module_like(expected), Timings(), Timings(), Timings()
    os.environ["TENSORKEEP_CACHE"] = str(folder / "cache")
    with Server(registry, folder) as server:

        def sent():
            return sum(server.sent(f"/v1/{r}") for r in ("manifest", "bases", "blocks", "deltas"))

        for number, way in interleaved(WAYS, rounds):
            os.environ["TENSORKEEP_DELTAS"] = WAYS[way]
            server.client().load_into(model, earlier)
            client = server.client()
            client.get(later)
            settle()
            before, used, started = sent(), cpu_seconds(server), now()
            client.load_into(model, later)
            if number >= 0:
                seconds[way].append(now() - started)
                cpu[way].append(cpu_seconds(server) - used)
                moved[way].append((sent() - before) / later.size)
            assert all(torch.equal(t, expected[name]) for name, t in model.state_dict().items())
            shutil.rmtree(folder / "cache")
    return seconds, cpu, moved


def over(link, folder, rounds):
    """What `loads` finds in a process that has that link for its loopback."""
    as_root = ["--user", "--map-root-user"] if os.geteuid() else []
    command = ["unshare", *as_root, "--net", "sh", "-c", f'{LINKS[link]} && exec "$@"', "sh"]
    command += [sys.executable, "-m", "benchmarks.wire", f"--rounds={rounds}", f"--inside={folder}"]
    subprocess.run(command, check=True)
    found = []
    for figures in json.loads((folder / "found.json").read_text()):
        found.append(Timings())
        found[-1].update(figures)
    return found


def report(folder, rounds):
    found, targets = {link: over(link, folder, rounds) for link in LINKS}, Targets()
    table(
        f"Loading the next bf16 checkpoint of distilgpt2, {APART} steps on",
        ["link", "", "seconds", "CPU seconds of both ends", "fraction of its bytes moved"],
        [[link, way, *(each.cell(way) for each in found[link])] for link in LINKS for way in WAYS],
    )
    targets.add(f"bytes moved at {SLOW}", found[SLOW][2].median(OURS), 0.20)
    for link, limit in ((SLOW, 0.5), (FAST, 1)):
        seconds = found[link][0]
        ratio = round(seconds.median(OURS) / seconds.median(PEER), 2)
        targets.add(f"load time, {link}, against a full download", ratio, limit)
    table("Targets", ["", "measured", "target", ""], targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--first", type=int, default=APART, help="the earlier checkpoint's step")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to measure")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        found = loads(options.inside, options.rounds)
        (options.inside / "found.json").write_text(json.dumps(found))
        return
    options.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as name:
        train(Path(name), options.first)
        report(Path(name), options.rounds)


if __name__ == "__main__":
    main()
