"""Whether anything grows in a long run, and what many metrics cost. It needs Linux.

python -m benchmarks.long_run
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

import tensorkeep as tk
from benchmarks.measuring import Targets, table
from tensorkeep.api.run import owned_run_of
from tensorkeep.metrics.chunks import POINT

PARTS, METRICS = 5, 1000


def many_saves(folder, saves, targets):
    """With the defaults and a policy, each as soon as the one before it is durable."""
    registry, own, rows = tk.Registry(folder), psutil.Process(), []
    keep, size = tk.Keep(last=3, every=50, best="loss:min"), saves // PARTS
    with registry.start_run("r", keep=keep) as run:
        for start in range(0, saves, size):
            times, descriptors = [], []
            for step in range(start, start + size):
                state = {f"w{n}": torch.randn(1 << 14) for n in range(8)}
                began = time.perf_counter()
                run.save(state, step=step, metrics={"loss": random.random()}).result()
                times.append(time.perf_counter() - began)
                descriptors.append(own.num_fds())
            mirror = sum(child.memory_info().rss for child in own.children())
            memory = own.memory_info().rss / 1e6, mirror / 1e6
            rows.append([start + size, 1000 * statistics.median(times), *memory, min(descriptors)])
    assert registry.verify().ok and registry.get("r").step == saves - 1
    columns = ["saves", "until durable, ms", "memory, MB", "the mirror's, MB", "open descriptors"]
    table(f"{saves:,} saves", columns, [[f"{each:,.0f}" for each in row] for row in rows])
    for name, first, last in zip(columns[1:], rows[0][1:], rows[-1][1:], strict=True):
        targets.add(f"{name}: the last fifth against the first", last / first, 1.2)


def many_metrics(folder, flushes, targets):
    """A flush after each step, for long enough that the journal is emptied several times."""
    own, names = psutil.Process(), [f"grad_norm/layers.{n}.weight" for n in range(METRICS)]
    with tk.Registry(folder, mlflow=False).start_run("r") as run:
        before, began = own.io_counters().write_chars, time.process_time()
        for step in range(flushes):
            run.log({name: random.random() for name in names}, step=step)
            owned_run_of(run).recorder.flush()
    written, cpu = own.io_counters().write_chars - before, time.process_time() - began
    row = [f"{written / flushes / 1000:.0f}", f"{cpu / flushes * 1000:.0f}"]
    table(f"A flush of {METRICS:,} metrics, the mean of {flushes:,}", ["kB", "ms of CPU"], [row])
    targets.add("a flush, against its points' bytes", written / flushes / METRICS / POINT.size, 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=5000)
    parser.add_argument("--flushes", type=int, default=1500)
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        many_metrics(Path(folder, "metrics"), options.flushes, targets)
        many_saves(Path(folder, "saves"), options.saves, targets)
    table("Targets", ["", "measured", "target", ""], targets)


if __name__ == "__main__":
    main()
