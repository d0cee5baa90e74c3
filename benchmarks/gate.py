"""How long a save and its pruning keep others out of PostgreSQL's gate, beside the first release.

python -m benchmarks.gate
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa
import torch

import tensorkeep as tk
from benchmarks.measuring import Targets, Timings, interleaved, table

TODAY, FIRST = "this release", "the first release"
SIZES, ROUNDS, SAVES = (10, 300, 3000), 3, 3


def measure(url, store):
    """Seconds by the number of new tensors, from the statement that takes the gate to the commit.

    Both releases run it, so it uses only public names.
    """
    registry, began, held = tk.Registry(url, store=store, mlflow=False), {}, []

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def enter(connection, _, statement, *__):
        if statement == "UPDATE tk_registry SET generation=tk_registry.generation":
            began[connection.connection.dbapi_connection] = time.perf_counter()

    @sa.event.listens_for(sa.Pool, "checkin")
    def leave(connection, _):
        if connection in began:
            held.append(time.perf_counter() - began.pop(connection))

    def attempts(name, tensors):
        held.clear()
        for step in range(SAVES):
            with registry.start_run(name, keep=tk.Keep(last=1), resume=True) as run:
                if tensors:
                    # Each is just large enough to be a blob of its own.
                    run.save({f"w{n}": torch.rand(4096) for n in range(tensors)}, step=step)
        assert held
        return sum(held) / SAVES

    found = {}
    for size in SIZES:
        attempts(f"r{size}", size)
        # Only `close` waits for the pruning, so each save has a run, whose cost is taken off.
        found[size] = attempts(f"r{size}", size) - attempts(f"r{size}", 0)
    print(json.dumps(found))


def main():
    from tests.compatibility.conftest import unpack_first_release
    from tests.services import postgres_server

    timings = {size: Timings() for size in SIZES}
    code = "import sys, benchmarks.gate as gate; gate.measure(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as folder, postgres_server(durable=True) as postgres:
        old = unpack_first_release(Path(folder))
        paths = {TODAY: {}, FIRST: {"PYTHONPATH": f"{old}:{old.with_name('migrations')}"}}
        for number, release in interleaved(paths, ROUNDS):
            if number >= 0:
                place = postgres.url(postgres.create_database()), tempfile.mkdtemp(dir=folder)
                command = [sys.executable, "-c", code, *place]
                printed = subprocess.check_output(command, env=os.environ | paths[release])
                for size, seconds in json.loads(printed).items():
                    timings[int(size)][release].append(seconds)
    rows = [[f"{size:,}", each.cell(TODAY), each.cell(FIRST)] for size, each in timings.items()]
    table("Seconds in the gate, for a save with its pruning", ["new tensors", TODAY, FIRST], rows)
    targets = Targets()
    targets.add("3,000 new tensors", 1000 * timings[3000].median(TODAY), 130, "ms")
    table("Targets", ["", "measured", "target", ""], targets)


if __name__ == "__main__":
    main()
