"""What the target's MLflow hears of a copied run."""

from tests.faults.states import train


def test_the_mirror_hears_of_a_copied_run_once(registry, local):
    train(registry, "a", [0, 1], losses=[0.5, 0.25])
    for steps in ([], [2]):
        train(registry, "a", steps, losses=[0, 0, 0.125])
        registry.record("a@0", {f"after_{len(steps)}": 1})
        for _ in range(2):
            registry.copy("a", local.registry)
            local.sync()
    (run,) = local.runs()
    started = registry.attempts("a")[0].started.timestamp()
    assert (run.info.run_name, run.info.status) == ("a", "FINISHED")
    assert abs(run.info.start_time - started * 1000) <= 1
    assert local.history(run, "loss") == [(0, 0.5), (1, 0.25), (2, 0.125)]
    assert local.history(run, "after_0") == local.history(run, "after_1") == [(0, 1.0)]
    assert len(local.models()) == 3
