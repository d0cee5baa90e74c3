import signal
import threading

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.distributed import join
from tests.distributed.launching import launch
from tests.distributed.training import start


def stop_during_a_save(folder):
    released, covered = threading.Event(), join._is_covered
    join._is_covered = lambda tensor: released.wait() and covered(tensor)
    model, answers = torch.nn.Linear(2, 2), []
    with start(folder, stop_on="TERM" if dist.get_rank() else None) as run:
        saving = run.save(model, step=0)
        for step in range(1, 100):
            if (dist.get_rank(), step) == (2, 50):
                signal.raise_signal(signal.SIGTERM)
            answers.append(run.should_stop())
        assert not saving.done()
        released.set()
        run.save(model, step=step)
    return answers.count(False), answers[-1], run.should_stop()


def test_all_ranks_stop_at_one_step_when_one_is_signalled_and_no_save_holds_them_up(tmp_path):
    assert launch(3, stop_during_a_save, tmp_path) == [(49, True, True)] * 3
    registry = tk.Registry(tmp_path)
    assert [each.step for each in registry.checkpoints("run")] == [0, 99]
    assert registry.run("run").status == "interrupted"


def ask_after_a_rank_has_left(folder):
    with start(folder, stop_on="TERM") as run:
        for _ in range(2 if dist.get_rank() != 1 else 0):
            with pytest.raises(tk.UnavailableError, match="Every rank must call should_stop"):
                run.should_stop()
    dist.barrier()


def test_a_rank_that_closes_the_run_frees_those_that_ask(tmp_path):
    launch(3, ask_after_a_rank_has_left, tmp_path, timeout=900)
