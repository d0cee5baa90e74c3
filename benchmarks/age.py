"""The CPU that a save takes, with its pruning and mirroring, in a young run and an old one.

python -m benchmarks.age

The old run's checkpoints and its list of models in MLflow are filled in bulk, with rows only. The
mirror's work is done in this process, once after each save, so that it is counted.
"""

import argparse
import os
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "ERROR"}

import torch

import tensorkeep as tk
from benchmarks.measuring import Targets, table
from tensorkeep.api.registry import backend_of
from tensorkeep.api.run import owned_run_of
from tensorkeep.catalog import tables
from tensorkeep.tracking import sqlite_uris
from tensorkeep.tracking.worker_service import WorkerService
from tests.support import repo_of

YOUNG = 20
EVERY = 1000
POLICIES = {"no policy": None, "a policy": tk.Keep(last=3, every=EVERY, best="loss:min")}


def add_past(registry, folder, count):
    """Copies of the run's one checkpoint, at earlier steps that `EVERY` keeps."""
    with repo_of(registry).change() as tx:
        row = dict(tx.first(tables.checkpoints.select())._mapping) | {"mlflow_model_id": None}
        past = ({"id": f"{n:020x}", "step": n * EVERY, "rank": n - count} for n in range(count))
        tx.many(tables.checkpoints.insert(), [row | each for each in past])
    with closing(sqlite3.connect(folder / "mlflow.db")) as mlflow, mlflow:
        mlflow.executemany(
            "INSERT INTO inputs (input_uuid, source_type, source_id, destination_type,"
            " destination_id, step) VALUES (?, 'RUN_OUTPUT', ?, 'MODEL_OUTPUT', ?, ?)",
            (
                (f"{n:032x}", run_id, f"m-{n:032x}", n * EVERY)
                for run_id in [registry.run("r").mlflow_run_id]
                for n in range(count)
            ),
        )


def saving(folder, count, keep, stack):
    """A call that saves once, and returns the seconds of CPU that all of it took."""
    registry = tk.Registry(folder, mlflow=False)
    run = stack.enter_context(registry.start_run("r", keep=keep))
    mirror = WorkerService(str(folder), sqlite_uris.of_sqlite(folder / "mlflow.db"))
    backend, steps = backend_of(registry), iter(range(count * EVERY, 2**62))
    backend.mirror.registered = lambda ids: mirror.registered("", list(ids))
    owned = owned_run_of(run)

    def save():
        began = time.process_time()
        run.save({"w": torch.randn(1 << 14)}, step=next(steps), metrics={"loss": 1.0}).result()
        backend.pruning._attempts[owned.handle.token].last.wait()
        owned.recorder.flush()
        mirror.sweep()
        return time.process_time() - began

    save()
    add_past(registry, folder, count)
    backend.pruning._paces[owned.handle.id].version = None  # It has not seen them saved.
    for _ in range(5):
        save()
    return save


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=20_000)
    parser.add_argument("--saves", type=int, default=100, help="enough to include a whole plan")
    options, rows, targets = parser.parse_args(), [], Targets()
    for name, keep in POLICIES.items():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            counts = YOUNG, options.checkpoints
            saves = [saving(Path(folder, str(count)), count, keep, stack) for count in counts]
            taken = [[save() for save in saves] for _ in range(options.saves)]
        young, old = (sum(each) / options.saves for each in zip(*taken, strict=True))
        rows.append([name, f"{young:.3f}", f"{old:.3f}"])
        targets.add(f"{name}: the old run against the young", old / young, 1.2)
    columns = ["", *(f"from {count:,} checkpoints" for count in counts)]
    table(f"Seconds of CPU for a save, the mean of {options.saves}", columns, rows)
    table("Targets", ["", "measured", "target", ""], targets)


if __name__ == "__main__":
    main()
