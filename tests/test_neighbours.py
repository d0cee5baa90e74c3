"""The library leaves alone what it shares with the rest of the process."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tensorkeep.maintenance.prune import apply
from tests.faults.states import train

LOGGING = """
import logging, sys, torch, tensorkeep as tk
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(name)s: %(message)s")
registry = tk.Registry(sys.argv[1], mlflow=False)
with registry.start_run("r", keep=tk.Keep(last=1)) as run:
    for step in (1, 2):
        run.save({"w": torch.ones(2)}, step=step, metrics={"loss": 1})
registry.load("r")
logging.getLogger("alembic.runtime.migration").info("the program's own")
"""


def test_a_new_registry_adds_nothing_to_a_log_at_info(tmp_path):
    command = [sys.executable, "-c", LOGGING, tmp_path / "new"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "alembic.runtime.migration: the program's own\n"


def test_explaining_on_two_threads_leaves_the_cycle_collector_on(registry, monkeypatch):
    """The second finds the collector off, and goes on only once the first has switched it on."""
    train(registry, "a", [0])
    looked, advise, is_enabled = threading.Event(), apply.advise, gc.isenabled
    inside = threading.Event()

    def waiting_for_the_second(*arguments):
        inside.set()
        assert looked.wait(60)
        return advise(*arguments)

    def waiting_for_the_first():
        found = is_enabled()
        looked.set()
        first.result()
        return found

    monkeypatch.setattr(apply, "advise", waiting_for_the_second)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(registry.explain)
        assert inside.wait(60)
        monkeypatch.setattr(gc, "isenabled", waiting_for_the_first)
        registry.explain()
    left_on = is_enabled()
    gc.enable()
    assert left_on
