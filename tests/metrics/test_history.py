import math

import numpy as np
import torch

import tensorkeep as tk


def test_names_and_values_are_kept_exactly(any_registry):
    logged = {"mAP@0.5": 0.1, "acc (%)": math.inf, "f1[macro]": -math.inf, "'; --": math.nan}
    with any_registry.start_run("r", config={"note": "x" * 10_000}) as run:
        run.log(logged, step=2**40)
        run.save({"w": torch.ones(1)}, step=1, metrics=logged)
    for name, value in logged.items():
        assert repr(any_registry.history("r", name)[-1][:]) == repr((2**40, value))
    assert repr(any_registry.get("r").metrics) == repr(logged)
    assert any_registry.run("r").config == {"note": "x" * 10_000}


def train(registry, steps, value, *, save=None, restore=False):
    state = {"w": torch.ones(1)}
    with registry.start_run("r", resume=True) as run:
        if restore:
            run.restore(state)
        for step in steps:
            run.log({"loss": value} | ({"val": value} if step % 100 == 0 else {}), step=step)
            if step == save:
                run.save(state, step=step)


def test_a_resume_gives_one_line_and_keeps_the_abandoned_points(any_registry):
    train(any_registry, range(901), 1, save=600)
    train(any_registry, range(601, 651), 2, restore=True)
    line = [(step, 1 if step <= 600 else 2) for step in range(651)]
    assert any_registry.history("r", "loss") == line
    assert any_registry.history("r", "loss", abandoned=True) == [(s, 1) for s in range(601, 901)]
    assert any_registry.history("r", "val") == [(step, 1) for step in range(0, 601, 100)]
    info = any_registry.run("r")
    assert (info.last_step, info.metrics["loss"]) == (650, 2)
    assert (info.lowest["loss"], info.highest["loss"]) == (1, 2)
    assert [attempt.restored_step for attempt in any_registry.attempts("r")] == [None, 600]


def test_a_resume_with_no_restore_rewinds_too(registry):
    train(registry, range(901), 1)
    train(registry, range(601, 603), 2)
    assert registry.history("r", "loss")[-3:] == [(600, 1), (601, 2), (602, 2)]


def test_restoring_the_best_for_a_last_test_abandons_nothing(registry):
    train(registry, range(10), 1, save=3)
    with registry.start_run("r", resume=True) as run:
        run.restore({"w": torch.ones(1)}, "r@3")
        run.log({"test": 5}, step=3)
    assert len(registry.history("r", "loss")) == 10


def test_a_metric_on_another_axis_does_not_cut_the_others(registry):
    for epochs in (range(5), range(3, 4)):
        with registry.start_run("r", resume=True) as run:
            for epoch in epochs:
                run.log({"val": 1}, step=epoch)
                run.log({"loss": 1}, step=epoch * 100)
    assert [step for step, _ in registry.history("r", "loss")] == [0, 100, 200, 300]


def test_late_points_are_sorted_in_and_a_repeated_step_is_replaced(registry):
    with registry.start_run("r") as run:
        for step, value in [(1, 1), (3, 3), (2, 2), (3, 4)]:
            run.log({"x": value}, step=step)
            registry.history("r", "x")
        assert registry.history("r", "x") == [(1, 1), (2, 2), (3, 4)]
    assert registry.history("r", "x", abandoned=True) == [(3, 3)]


def test_a_spike_and_a_nan_survive_downsampling_a_million_points():
    values = np.random.default_rng(0).random(1_000_000)
    values[[123_457, 123_458, 654_321]] = 50, np.nan, -50
    steps = np.arange(len(values))
    shown = tk.Series(steps, values, steps * 1.0).downsample(1000)
    assert len(shown) < 1100
    assert {0, 123_457, 123_458, 654_321, 999_999} <= set(shown.steps.tolist())


def test_points_between_the_restored_step_and_the_next_one_logged_are_abandoned(registry):
    train(registry, range(500, 901, 50), 1, save=600)
    train(registry, [700, 800], 2, restore=True)
    assert registry.history("r", "loss") == [(500, 1), (550, 1), (600, 1), (700, 2), (800, 2)]


def test_checkpoints_may_count_epochs_where_metrics_count_iterations(registry):
    state = {"w": torch.ones(1)}
    for epochs in (range(5), range(3, 4)):
        with registry.start_run("r", resume=True) as run:
            run.restore(state)
            for epoch in epochs:
                run.log({"loss": 1} | ({"rare": 1} if epoch != 3 else {}), step=epoch * 100)
                if epoch == 2:
                    run.save(state, step=epoch)
    assert [step for step, _ in registry.history("r", "loss")] == [0, 100, 200, 300]
    assert [step for step, _ in registry.history("r", "rare")] == [0, 100, 200]
