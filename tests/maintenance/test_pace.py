"""The work after a save does not grow with the run's checkpoints."""

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import checkpoints
from tensorkeep.maintenance.prune import pace
from tests.faults.states import state, steps, train


@pytest.fixture
def save(registry):
    def save(run, step):
        run.save(state(step), step=step).result()
        (background,) = backend_of(registry).pruning._attempts.values()
        background.last.wait()
        return len(steps(registry, "r"))

    return save


def test_without_a_policy_no_checkpoint_is_read(registry, monkeypatch):
    reads = []
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "live", lambda *what: reads.append(what) or [])
        train(registry, "r", [1, 2])
    assert (reads, steps(registry, "r")) == ([], [1, 2])


def test_a_long_run_is_pruned_once_in_several_saves_and_when_it_closes(registry, monkeypatch, save):
    monkeypatch.setattr(pace, "CHECKPOINTS_PER_SAVE", 2)
    train(registry, "r", range(6))
    with registry.start_run("r", keep=tk.Keep(last=6), resume=True) as run:
        assert [save(run, step) for step in range(6, 11)] == [6, 7, 8, 6, 7]
        registry.set_policy("r", tk.Keep(last=5))
        assert [save(run, step) for step in (11, 12)] == [5, 6]
    assert steps(registry, "r") == [8, 9, 10, 11, 12]


def test_runs_that_share_a_limit_are_pruned_after_every_save(registry, monkeypatch, save):
    monkeypatch.setattr(pace, "CHECKPOINTS_PER_SAVE", 1)
    registry.set_policy("default/", tk.Keep(last=2, max_bytes="1GB"))
    train(registry, "other", [1, 2])
    with registry.start_run("r") as run:
        assert [save(run, step) for step in range(4)] == [1, 2, 2, 2]
