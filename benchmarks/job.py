"""What a new process pays with every default on, and no warm-up: `python -m benchmarks.job`.

Each round is a job of its own, in a registry that an earlier job has used. It starts a run, trains
for a second, saves, and does that twice more before it closes the run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import Targets, Timings, interleaved, settle, table

OURS, SYNCED = "tensorkeep", "torch.save, fsync"
PARTS = ["start", "first save", "later save", "training", "close", "whole job"]


def job(kind, folder, steps):
    """Returns the seconds of each part."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(12)))
    batch, taken = torch.randn(64, 2048), dict.fromkeys(PARTS, 0.0)

    def timed(part, action, *arguments, **options):
        began = time.perf_counter()
        result = action(*arguments, **options)
        taken[part] += time.perf_counter() - began
        return result

    @torch.no_grad()
    def train():
        for _ in range(steps):
            model(batch)
        torch._foreach_add_(list(model.parameters()), 1e-6)

    def start():
        import tensorkeep as tk

        return tk.Registry(Path(folder, "registry")).start_run(keep=tk.Keep(last=1))

    def with_torch(state, step):
        with Path(folder, f"{step}.pt").open("wb") as file:
            torch.save(state.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    model(batch)
    began = time.perf_counter()
    run = timed("start", start) if kind == OURS else None
    for step in range(3):
        timed("training", train)
        timed(
            "later save" if step else "first save",
            run.save if run else with_torch,
            model,
            step=step,
        )
    if run:
        timed("close", run.close)
    return taken | {"later save": taken["later save"] / 2, "whole job": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15, help="between two saves")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to measure")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    timings = {part: Timings() for part in PARTS}
    code = (
        "import sys, json, benchmarks.job as b; print(json.dumps(b.job(*json.loads(sys.argv[1]))))"
    )
    with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as folder:
        for number, kind in interleaved([OURS, SYNCED], options.rounds):
            for old in Path(folder).glob("*.pt"):
                old.unlink()
            settle()
            command = [sys.executable, "-c", code, json.dumps([kind, folder, options.steps])]
            for part, seconds in json.loads(subprocess.check_output(command)).items():
                if number >= 0 and seconds:
                    timings[part][kind].append(seconds)
    rows = [[part, each.cell(OURS), each.cell(SYNCED)] for part, each in timings.items()]
    table("A job that saves 201 MB three times, in seconds", ["", OURS, SYNCED], rows)
    first, targets = timings["first save"], Targets()
    targets.add(f"first save, against {SYNCED}", first.median(OURS) / first.median(SYNCED), 0.4)
    table("Targets", ["", "measured", "target", ""], targets)


if __name__ == "__main__":
    main()
