"""What a killed save leaves behind."""

import os
import signal

import tensorkeep as tk
from tensorkeep.repository import commits
from tensorkeep.repository.job import open_job
from tests.faults import disk
from tests.faults.processes import Child
from tests.faults.states import TENSOR, train
from tests.support import repo_of


def killed_in_its_save(registry, say, step):
    commits.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    train(registry, "a", [step])


def test_a_trainer_that_is_killed_in_every_save_leaves_the_files_of_one(any_registry, cli):
    train(any_registry, "a", [0], keep=tk.Keep(last=1))
    needed = disk.stored(any_registry)
    for step in (1, 2, 3):
        with Child(any_registry, killed_in_its_save, step) as child:
            assert child.wait()
        left = disk.stored(any_registry) - needed
        assert 2 * TENSOR < left < 3 * TENSOR
    assert f"Killed writers left {left / 1000:.1f} kB more" in cli(any_registry, "du").err
    any_registry.start_run("a", resume=True).close()
    assert (disk.stored(any_registry), cli(any_registry, "du").err) == (needed, "")


def test_a_start_leaves_a_live_writers_files_alone(registry, cli):
    train(registry, "a", [0])
    with open_job(repo_of(registry), "save") as job:
        pack = job.new_pack().finish()
        with Child(registry, killed_in_its_save, 1) as child:
            assert child.wait()
        registry.start_run("a", resume=True).close()
        assert (disk.root(registry) / pack.name).exists()
        assert cli(registry, "du").err == ""
