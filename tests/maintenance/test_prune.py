import logging

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import checkpoints
from tensorkeep.refs import parse_run
from tests.faults import disk
from tests.faults.states import TENSOR, assert_whole, decided, state, steps, train
from tests.support import repo_of

INDEXES = 2000
"""More than the indexes of a test's packs take, and far less than one tensor."""


def trashed(registry):
    return [(each.checkpoint.step, each.part) for each in registry.trash()]


def test_a_run_follows_its_own_policy_else_its_projects_else_none(any_registry):
    registry = any_registry
    for project, name in [("p", "own"), ("p", "plain"), ("q", "free")]:
        train(registry, name, range(3), project=project)
    registry.set_policy("p/", tk.Keep(last=1))
    registry.set_policy("p/own", tk.Keep(last=2))
    assert len(disk.everything(registry)) == 9
    plan = registry.prune()
    assert [steps(registry, run) for run in registry.runs()] == [[1, 2], [2], [0, 1, 2]]
    assert plan.kept[-1].reasons == ("no policy",)
    registry.set_policy("p/own", None)
    assert decided(registry.prune("p/").removed) == [1]


def test_a_policy_given_to_prune_is_not_stored_and_one_given_to_start_run_is(registry):
    train(registry, "a", range(3), keep=tk.Keep(last=3))
    registry.prune("a", keep=tk.Keep(last=1))
    train(registry, "a", range(3, 6))
    assert registry.policies() == {"default/a": tk.Keep(last=3)}
    assert steps(registry, "a") == [3, 4, 5]


def test_the_latest_follows_commit_order_after_a_rewind(registry):
    train(registry, "a", [700, 100], keep=tk.Keep(last=1))
    assert (steps(registry, "a"), registry.get("a").step) == ([100], 100)


def test_a_mistyped_metric_warns_once_and_removes_nothing_until_it_appears(registry, caplog):
    with caplog.at_level(logging.WARNING):
        train(registry, "a", range(3), keep=tk.Keep(last=1, best="los:min"), losses=[1, 2, 3])
    assert steps(registry, "a") == [0, 1, 2]
    assert caplog.text.count("Metrics seen: loss.") == 1
    registry.record("a@1", {"los": 0})
    assert decided(registry.prune("a").removed) == [0]


def test_a_run_that_restores_from_another_never_touches_it(registry):
    train(registry, "old", range(2))
    with registry.start_run("new", keep=tk.Keep(last=1)) as run:
        run.restore(state(5), "old@0")
        for step in (0, 1, 2):
            run.save(state(step), step=step)
    registry.gc(empty_trash=True)
    assert [str(each) for each in disk.assert_all_whole(registry)] == [
        *("default/old@0", "default/old@1", "default/new@2")
    ]


def test_a_dry_run_changes_nothing_and_foretells_the_pruning(registry):
    train(registry, "a", range(4))
    keep, before = tk.Keep(last=2, optimizer_last=1), disk.files(registry)
    plan = registry.prune("a", keep=keep, dry_run=True)
    assert (disk.files(registry), registry.trash(), registry.audit()) == (before, [], [])
    assert [decided(part) for part in (plan.kept, plan.removed, plan.slimmed)] == [
        *([2, 3], [0, 1], [2])
    ]
    assert registry.prune("a", keep=keep) == plan


def assert_frees(registry, target, keep):
    """The bytes that the plan names, which the packs must shrink by."""
    before, foretold = disk.stored(registry), registry.prune(target, keep=keep, dry_run=True)
    assert registry.prune(target, keep=keep).bytes_freed == foretold.bytes_freed
    registry.gc(empty_trash=True)
    assert 0 <= before - disk.stored(registry) - foretold.bytes_freed < INDEXES
    disk.assert_all_whole(registry)
    return foretold.bytes_freed


def test_bytes_freed_leaves_out_what_other_checkpoints_and_runs_share(any_registry):
    train(any_registry, "a", range(4))
    train(any_registry, "b", [0])
    # The head and optimizer state of step 1, and the optimizer state of step 2.
    assert assert_frees(any_registry, "a", tk.Keep(last=2, optimizer_last=1)) == 3 * TENSOR


def test_bytes_freed_counts_deltas_as_stored_and_a_base_with_its_last_delta(registry):
    saved = train(registry, "a", [0, 1, 5])
    registry.compact()
    first, second = (disk.blobs_of(registry, each) for each in saved[:2])
    assert first["head"].stored < TENSOR / 2
    train(registry, "a", [9])
    # Step 5 goes, but its head stays as the base of step 0's.
    assert first["moment"].base is None
    freed = assert_frees(registry, "a", tk.Keep(every=10))
    assert freed == second["head"].stored + 2 * TENSOR
    assert assert_frees(registry, "a", tk.Keep(last=1)) == first["head"].stored + 2 * TENSOR


def test_max_bytes_bounds_a_project_while_its_runs_train(registry):
    registry.set_policy("default/", tk.Keep(last=9, max_bytes=7 * TENSOR))
    train(registry, "a", range(3))
    train(registry, "b", range(3, 5))
    assert (steps(registry, "a"), steps(registry, "b")) == ([2], [3, 4])


def test_an_idle_run_comes_down_to_its_best(registry, wait):
    train(
        registry, "a", range(3), keep=tk.Keep(last=3, best="loss:min", idle="2d"), losses=[2, 1, 3]
    )
    wait(47)
    assert registry.prune().removed == []
    wait(2)
    assert registry.prune().removed[0].reasons == ("the run has been idle for 2d",)
    assert steps(registry, "a") == [1]


def test_an_idle_run_that_was_interrupted_can_still_resume(registry, wait):
    keep = tk.Keep(last=3, best="loss:min", idle="2d")
    train(registry, "a", range(3), keep=keep, losses=[2, 1, 3])
    registry.start_run("a", resume=True).close("interrupted")
    wait(49)
    assert registry.prune().kept[-1].reasons == ("latest of an interrupted run",)
    assert steps(registry, "a") == [1, 2]


def test_thirty_saves_stay_within_five_checkpoints_with_no_scheduler(registry):
    size = 1 << 18
    with registry.start_run("a", keep=tk.Keep(last=3)) as run:
        for step in range(30):
            run.save({"w": torch.full([size // 4], float(step))}, step=step)
    assert (steps(registry, "a"), trashed(registry)) == ([27, 28, 29], [(26, "checkpoint")])
    assert 4 * size < disk.stored(registry, "") <= 5 * size


def test_routine_slimming_keeps_only_its_last_optimizer_state_in_the_trash(registry):
    train(registry, "a", range(5), keep=tk.Keep(last=9, optimizer_last=1))
    assert [each.slimmed for each in disk.assert_all_whole(registry)] == [True] * 4 + [False]
    assert trashed(registry) == [(3, "optimizer")]
    assert disk.stored(registry) // TENSOR == 1 + 5 + 2


def test_all_that_a_mistyped_policy_removes_can_be_undone(registry):
    train(registry, "a", range(4), keep=tk.Keep(last=10))
    train(registry, "a", [4], keep=tk.Keep(last=1))
    train(registry, "a", range(5, 8))
    registry.gc()
    assert [step for step, _ in trashed(registry)] == [0, 1, 2, 3, 6]
    for step in range(4):
        assert_whole(registry, registry.undelete(f"a@{step}"))


def test_what_a_watcher_waits_for_stays(registry):
    train(registry, "a", range(3))
    backend_of(registry).holds.watch("hold", parse_run("a"), "eval")
    backend_of(registry).checkpoints.record("a@0", {"acc": 1}, "eval")
    plan = registry.prune("a", keep=tk.Keep(last=1))
    assert (decided(plan.removed), plan.kept[0].reasons) == ([0], ("waiting for eval --watch",))


def test_what_is_registered_stays_and_so_does_all_while_there_is_no_answer(registry, mirrored):
    saved = train(registry, "a", range(3))
    models, keep = mirrored(registry), tk.Keep(last=1, optimizer_last=1)
    models.versions = None
    plan = registry.prune("a", keep=keep)
    assert (plan.removed, plan.slimmed) == ([], [])
    assert "did not answer" in plan.kept[0].reasons[0]
    models.versions = {saved[0].id: "registered as m/1"}
    plan = registry.prune("a", keep=keep)
    assert (decided(plan.removed), plan.slimmed) == ([1], [])
    assert registry.explain("a").kept[0].reasons[1].startswith("registered as m/1 (as of 20")
    models.versions = {}
    assert decided(registry.prune("a", keep=keep).removed) == [0]


def test_retention_asks_the_same_mlflow_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = tk.Registry("registry", mlflow="sqlite:///mlflow.db?timeout=5")
    backend_of(registry).admin.initialize()
    monkeypatch.chdir("/")
    known = backend_of(tk.Registry(registry.url)).mirror.settings.known_uri
    assert known == f"sqlite:///{tmp_path}/mlflow.db?timeout=5"


@pytest.mark.parametrize("change", ["pin", "lease", "policy", "result", "promotion", "rm"])
def test_a_plan_is_checked_again_by_the_transaction_that_trashes(any_registry, mirrored, change):
    registry = any_registry
    train(registry, "a", range(3), losses=[3, 2, 1])
    registry.set_policy("a", tk.Keep(last=1, best="loss:min"))
    other = disk.reopened(registry)

    def promotion():
        with repo_of(other).change() as tx:
            checkpoints.update(tx, [first.id], mirrored=2)

    def rm():
        backend_of(other).mirror.registered = lambda _: {}
        other.remove("a@2")
        other.remove("a@1")

    first = registry.get("a@0")
    mirrored(registry).meanwhile = {
        "pin": lambda: other.pin("a@0"),
        "lease": lambda: backend_of(other).holds.lease("hold", "a@0", "someone"),
        "policy": lambda: other.set_policy("a", tk.Keep(every=10)),
        "result": lambda: other.record("a@0", {"loss": 0}),
        "promotion": promotion,
        "rm": rm,
    }[change]
    registry.prune("a")
    assert steps(registry, "a") == ([0] if change == "rm" else [0, 2])
