"""The cluster page's job, through a server, with stand-ins for `srun` and `scontrol`."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.training import assert_equal

ROOT = Path(__file__).parents[2]
JOB = ROOT / "examples/slurm_job.sh"

# Stands in for `python`. At step $AT, the training says so and waits for the test's signal.
PYTHON = f"""#!{sys.executable}
import os, runpy, sys, tensorkeep as tk

def log(run, metrics, *, step, log=tk.Run.log):
    log(run, metrics, step=step)
    if step == int(os.environ["AT"]):
        print(os.getpid(), flush=True)
        input()

tk.Run.log = log
try:
    runpy.run_path(sys.argv[1], run_name="__main__")
finally:
    if "mlflow" in sys.modules:
        sys.exit("MLflow was imported")
"""


@pytest.fixture
def sbatch(tmp_path):
    """Starts the job's script. `srun` is the text of that command."""

    def start(srun='exec "$@"', **environment):
        programs = {"srun": f"#!/bin/sh\n{srun}", "scontrol": '#!/bin/sh\necho "$@"'}
        for name, text in (programs | {"python": PYTHON}).items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        environment |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([JOB], cwd=JOB.parent, env=os.environ | environment, **pipes)

    return start


def test_a_job_that_is_warned_and_then_ended_resumes_to_the_same_weights(
    server, sbatch, monkeypatch
):
    monkeypatch.setenv("TENSORKEEP_URL", server.url)
    monkeypatch.setenv("TENSORKEEP_TOKEN", server.token("train"))
    monkeypatch.setenv("STEPS", "30")
    registry, train = server.registry, str(ROOT / "examples/slurm_train.py")

    def stopped(step, number, shell_too):
        with sbatch(AT=str(step)) as job:
            for pid in [int(job.stdout.readline()), job.pid][: 1 + shell_too]:
                os.kill(pid, number)
            said, _ = job.communicate("\n")
        assert (registry.run("job-7").status, registry.get("job-7").step) == ("interrupted", step)
        return job.returncode, said

    assert stopped(10, signal.SIGUSR1, shell_too=False) == (0, "requeue 7\n")
    assert stopped(20, signal.SIGTERM, shell_too=True) == (75, "")
    for job in ("7", "calm"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        runpy.run_path(train, run_name="__main__")

    assert registry.run("job-7").status == "finished"
    assert [each.restored_step for each in registry.attempts("job-7")] == [None, 10, 20]
    assert_equal(registry.weights("job-7@30"), registry.weights("job-calm@30"))
    assert registry.history("job-7", "loss") == registry.history("job-calm", "loss")


@pytest.mark.parametrize(
    ("status", "environment", "ends"),
    [
        (0, {}, (0, "")),
        (1, {}, (1, "")),
        (75, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, (0, "requeue 7_3\n")),
    ],
)
def test_only_a_task_that_was_stopped_is_requeued(sbatch, status, environment, ends):
    with sbatch(f"exit {status}", **environment) as job:
        said, _ = job.communicate()
    assert (job.returncode, said) == ends


def test_the_page_shows_the_script_as_it_is():
    assert JOB.read_text() in (ROOT / "docs/clusters.md").read_text()
