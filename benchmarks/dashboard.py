"""How long each view takes to draw in Chromium with large data, and the dashboard's memory.

python -m benchmarks.dashboard
"""

import argparse
import math
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch

import tensorkeep as tk
from tensorkeep.catalog import points as catalog_points, runs as catalog_runs, standings, versions
from tensorkeep.metrics.chunks import POINT, Chunk
from tensorkeep.refs import Target
from tests.dashboard.browser import chromium, dashboard
from tests.support import repo_of

LIMIT_SECONDS = 2
SAVING_RUNS = 20
PREDICTIONS = 50
CHART = "[data-testid=stEChartsChart] canvas"
VIEWS = [
    ("Runs", "?", "td strong"),
    ("Runs, filtered by config", "?config=lr<0.01&sort=best:loss", "td strong"),
    ("Runs, comparing the long metric", "?compare=p0/long&compare=p0/run-0", CHART),
    ("Runs, as a sweep", "?view=sweep&metric=loss&best=loss:min&key=lr&key=decay", CHART),
    ("Run, the long metric", "run?run=p0/long", CHART),
    ("Run, smoothed", "run?run=p0/long&smoothing=0.9", CHART),
    ("Checkpoint", "checkpoint?run=p0/long", CHART),
    ("Models", "models?", "td strong"),
    ("Predictions, two steps", "predictions?run=p0/run-0&versus=p0/run-0", ".picture"),
    ("Storage", "storage?", ".bar"),
    ("Storage, a project's policy preview", "storage?tab=policy&target=p0/&last=1", CHART),
    ("Samples, one of the many groups", "samples?file=data0/groups.h5&sample=70000", CHART),
    ("Samples, their gallery", "samples?file=data0/groups.h5&view=gallery&page=900", ".picture"),
    ("Samples, their tree", "samples?file=data0/groups.h5&view=tree&page0=900", ".tree"),
    ("Samples, the 70 GB dataset", "samples?file=data0/sparse.h5&view=tree&path=volume", CHART),
]
NAVIGATE = "url => { history.pushState({}, '', url); dispatchEvent(new PopStateEvent('popstate')) }"


def write_registry(folder, runs, points):
    registry = tk.Registry(folder / "registry", mlflow=False)
    with registry.start_run("long", project="p0", config={"lr": 0.1}) as run:
        for step, noise in enumerate(np.random.default_rng(0).random(points).tolist()):
            run.log({"loss": math.exp(-4 * step / points) + noise / 10}, step=step)
            if step % (points // 20) == 0:
                run.save(torch.nn.Linear(512, 512), step=step)
    for number in range(SAVING_RUNS):
        with registry.start_run(f"run-{number}", project="p0", config=config(number)) as run:
            for step in range(5):
                run.save(torch.nn.Linear(8, 8), step=step, metrics={"loss": 1 / (step + 1)})
            for step in range(0 if number else PREDICTIONS):
                run.log_samples("val", predictions(step), step=step)
    saved = registry.checkpoints("p0/")
    # Straight into the catalog: starting each of these would wait for the disk several times.
    with repo_of(registry).change() as tx:
        for number, each in enumerate(saved):
            versions.confirm(tx, each.id, {(each.run, str(number + 1)): versions.Details()})
        for number in range(SAVING_RUNS, runs - 1):
            row = catalog_runs.create(tx, Target(f"p{number % 9}", f"run-{number}"), config(number))
            segment = catalog_points.begin_segment(tx, row.id, None)
            packed = b"".join(POINT.pack(step, 1 / (step + number), tx.now) for step in range(10))
            chunks = [Chunk(name, segment, 0, packed) for name in ("loss", "accuracy", "val_loss")]
            catalog_points.write(tx, row.id, chunks)
            standings.settle(tx, row.id)


def config(number):
    model = {f"key{i}": i for i in range(30)}
    return {"lr": 10 ** -(number % 4 + 1), "decay": 1 / (number + 1), "model": model}


def predictions(step):
    image = np.random.default_rng(0).random((4, 3, 256, 256), "f4")
    label = image[:, 0] > 0.5
    return {"image": image, "label": label, "prediction": image[:, 0] > step / PREDICTIONS}


def write_files(folder, groups):
    folder.mkdir()
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with h5py.File(folder / "groups.h5", "w") as file:
        first = file.create_group("sample_0")
        first.update(image=image, label=3)
        # Each group is its own, and links to the same datasets, so that the file is quick to write.
        for number in range(1, groups):
            group = h5py.h5g.create(file.id, b"sample_%d" % number)
            for name in (b"image", b"label"):
                group.links.create_hard(name, first.id, name)
    with h5py.File(folder / "sparse.h5", "w") as file:
        volume = file.create_dataset("volume", (16_700, 1024, 1024), "f4")
        volume[len(volume) // 2] = np.random.default_rng(0).random((1024, 1024))


def seconds_to_draw(page, start, drawn):
    began = time.perf_counter()
    start()
    # `wait_for_selector` looks only twice a second.
    selector = f"[data-test-script-state=notRunning] {drawn}"
    page.wait_for_function("s => document.querySelector(s)", arg=selector, polling=25)
    elapsed = time.perf_counter() - began
    if alerts := page.get_by_role("alert").all_inner_texts():
        raise RuntimeError(f"{page.url} shows {alerts}")
    return elapsed


def measure(server, page):
    """Each view is drawn first by a link, with nothing of it cached, and then by a reload."""
    for name, address, drawn in VIEWS:
        page.goto(f"{server.address}/samples?file=none")
        page.wait_for_selector("[data-test-script-state=notRunning] .callout")
        url = f"{server.address}/{address}"
        first = seconds_to_draw(page, partial(page.evaluate, NAVIGATE, url), drawn)
        yield name, first, seconds_to_draw(page, page.reload, drawn)


def live_delay(server, page, registry):
    """The longest time from a `log` to its point being on the chart."""
    delays = []
    with registry.start_run("long", project="p0", resume=True) as run:
        last = registry.run(run).last_step
        page.goto(f"{server.address}/run?run=p0/long")
        page.wait_for_selector(CHART)
        for step in range(last + 1, last + 6):
            log = partial(run.log, {"loss": 0.1}, step=step)
            delays.append(seconds_to_draw(page, log, f"[aria-label='loss, from 0 to {step}']"))
    return max(delays)


class PeakMemory(threading.Thread):
    """Samples a process's resident memory."""

    def __init__(self, pid):
        super().__init__(daemon=True)
        self.process, self.peak, self.stopped = psutil.Process(pid), 0, threading.Event()
        self.start()

    def run(self):
        while not self.stopped.wait(0.01):
            self.peak = max(self.peak, self.process.memory_info().rss)

    def stop(self):
        self.stopped.set()
        self.join()
        return self.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--groups", type=int, default=100_000)
    sizes = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.perf_counter()
        write_registry(folder, sizes.runs, sizes.points)
        write_files(folder / "data", sizes.groups)
        print(
            f"{sizes.runs:,} runs, a metric of {sizes.points:,} points, {sizes.groups:,} groups and"
            f" a sparse 70 GB dataset, written in {time.perf_counter() - began:.0f} s.\n"
        )
        print(f"| View | First draw | Page reload | Both under {LIMIT_SECONDS} s |")
        print("|---|---:|---:|---|")
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            with dashboard(folder, "--data", folder / "data") as server:
                memory = PeakMemory(server.pid)
                for view, *times in measure(server, page):
                    cells = " | ".join(f"{seconds:.2f} s" for seconds in times)
                    print(f"| {view} | {cells} | {'yes' if max(times) < LIMIT_SECONDS else 'no'} |")
                delay = live_delay(server, page, tk.Registry(folder / "registry", mlflow=False))
                peak = memory.stop()
    print(
        f"\nFrom `log` to the long metric's chart, the slowest of five: {delay:.1f} s (limit 5 s)."
    )
    print(f"Peak memory of the dashboard's process: {peak / 1e6:.0f} MB (limit 1,000 MB).")


if __name__ == "__main__":
    main()
