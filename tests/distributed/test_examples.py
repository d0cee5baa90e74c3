"""Each example runs on two ranks: once undisturbed, and once killed and resumed."""

import os
import runpy
import signal
from pathlib import Path

import pytest

import tensorkeep as tk
from tensorkeep.api.run import owned_run_of
from tests.distributed.launching import launch, torchrun
from tests.distributed.training import assert_equal
from tests.support import needs

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(script, folder, killed_at=None):
    log = tk.Run.log

    def log_or_die(run, metrics, *, step):
        if step >= killed_at:
            owned_run_of(run).let_save_end()
            os.kill(os.getpid(), signal.SIGKILL)
        log(run, metrics, step=step)

    if killed_at:
        tk.Run.log = log_or_die
    os.chdir(folder)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    ("example", "name", "killed_at", "resumed_at", "steps", "metric"),
    [
        ("ddp", "ddp", 15, 10, 30, "loss"),
        ("fsdp", "fsdp", 15, 10, 30, "loss"),
        ("accelerate_loop", "accelerate", 5, 4, 8, "loss"),
        ("lightning_fit", "lightning", 20, 16, 32, "val_loss"),
        ("transformers_trainer", "transformers", 15, 10, 20, "eval_loss"),
    ],
)
def test_a_killed_training_resumes_bit_for_bit(
    tmp_path, example, name, killed_at, resumed_at, steps, metric
):
    if example in ("ddp", "fsdp", "transformers_trainer"):
        needs("torch", "2.6")  # 2.5 cannot run these on two CPU ranks.
    script, folders = EXAMPLES / f"{example}.py", [tmp_path / "calm", tmp_path / "killed"]
    calm, killed = (tk.Registry(folder / ".tensorkeep", mlflow=False) for folder in folders)
    for registry in (calm, killed):
        registry.start_run("sets-mirroring-off").close()

    launch(2, run_example, script, folders[0], timeout=None)
    launch(2, run_example, script, folders[1], killed_at, timeout=None, may_die=True)
    assert killed.get(name).step == resumed_at
    if example == "ddp":  # torchrun imports everything afresh, which is slow.
        torchrun(2, script, folders[1])
    else:
        launch(2, run_example, script, folders[1], timeout=None)

    assert [attempt.restored_step for attempt in killed.attempts(name)] == [None, resumed_at]
    assert (killed.run(name).status, killed.get(name).step) == ("finished", steps)
    assert_equal(killed.weights(name), calm.weights(name))
    assert killed.history(name, metric)[-2:] == calm.history(name, metric)[-2:]
