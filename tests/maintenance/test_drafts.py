"""Previewing a change of policy, and applying it."""

import os
import shutil
import struct

import pytest
from hypothesis import example, given, settings, strategies as st

import tensorkeep as tk
from tests.faults import disk
from tests.faults.states import TENSOR, decided, noise, state, steps, train

LOSSES = {"a": [3, 1, 4, 5, 6], "b": [9, 8, 2, 7], "c": [5, 5, 4]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Runs that share tensors with each other and with another project, some of them as deltas."""
    registry = tk.Registry(tmp_path_factory.mktemp("sweep") / "registry", mlflow=False)
    for number, (name, losses) in enumerate(LOSSES.items()):
        with registry.start_run(f"p/{name}") as run:
            for step, loss in enumerate(losses):
                run.save(state(2 * number + step, 16 << 10), step=step, metrics={"loss": loss})
                run.log_samples("val", {"x": noise(number, step, size=400)}, step=step)
    train(registry, "q/other", [1], size=16 << 10)
    assert registry.compact().tensors
    return registry.url


def policies(*, of_project):
    limits = {
        "best": st.just("loss:min"),
        "every": st.just(3),
        "optimizer_last": st.integers(1, 2),
        "max_bytes": st.integers(40_000, 250_000),
        "samples_last": st.integers(1, 2),
    }
    rules = st.fixed_dictionaries({"last": st.integers(1, 4)}, optional=limits)
    if of_project:
        ranked = st.tuples(rules, st.integers(1, 2))
        rules |= ranked.map(lambda pair: pair[0] | {"best": "loss:min", "best_runs": pair[1]})
    return st.one_of(rules, rules, st.just({"samples_last": 1})).map(lambda each: tk.Keep(**each))


OF_RUN, OF_PROJECT = policies(of_project=False), policies(of_project=True)
RUNS = st.sampled_from([f"p/{name}" for name in LOSSES])


def held(registry):
    """The ids of the checkpoints, of those with an optimizer's state, and of the attachments."""
    saved = [each for project in ("p/", "q/") for each in registry.checkpoints(project)]
    groups = saved, [each for each in saved if not each.slimmed], registry.attachments()
    return [{each.id for each in group} for group in groups]


def payload(registry):
    """The size of the pack files, without the index and trailer that end each."""
    packs = [path.read_bytes() for path in disk.files(registry, "packs")]
    return sum(len(pack) - 24 - struct.unpack("<Q", pack[-24:-16])[0] for pack in packs)


def ids(decisions):
    return {each.checkpoint.id for each in decisions}


@settings(max_examples=25 * int(os.environ.get("TENSORKEEP_STRESS", "1")))
@given(
    stored=st.fixed_dictionaries({}, optional={"p/": OF_PROJECT, "p/a": OF_RUN, "p/b": OF_RUN}),
    change=st.one_of(
        st.tuples(st.just("p/"), OF_PROJECT),
        st.tuples(RUNS, OF_RUN),
        st.tuples(st.just("p/a"), st.none()),
    ),
    pins=st.sets(st.sampled_from(["p/a@0", "p/b@1", "p/c@0"]), max_size=2),
)
@example({"p/a": tk.Keep(last=3)}, ("p/", tk.Keep(last=3, max_bytes=150_000)), set())
@example({"p/": tk.Keep(last=4, max_bytes=90_000), "p/a": tk.Keep(last=9)}, ("p/a", None), set())
@example({"p/": tk.Keep(last=1)}, ("p/", None), set())
def test_a_preview_is_what_applying_then_does(sweep, tmp_path_factory, stored, change, pins):
    folder = shutil.copytree(sweep, tmp_path_factory.mktemp("copy") / "registry")
    registry, (target, keep) = tk.Registry(folder, mlflow=False), change
    for name, policy in stored.items():
        registry.set_policy(name, policy)
    for ref in pins:
        registry.pin(ref)
    (saved, whole, attached), size = held(registry), payload(registry)

    preview = registry.preview_policy(target, keep)
    assert (held(registry), registry.policies()) == ([saved, whole, attached], stored)
    assert registry.apply_policy(target, keep, expected=preview) == preview
    registry.gc(empty_trash=True)

    assert held(registry) == [
        saved - ids(preview.removed),
        whole - ids(preview.removed) - ids(preview.slimmed),
        attached - {each.attachment.id for each in preview.attachments},
    ]
    assert size - payload(registry) == preview.bytes_freed
    assert registry.policies().get(target) == keep
    shutil.rmtree(folder)


def test_a_run_with_its_own_policy_counts_towards_max_bytes_and_loses_nothing(any_registry):
    registry = any_registry
    train(registry, "p/own", range(10, 13))
    train(registry, "p/plain", range(4))
    registry.set_policy("p/own", tk.Keep(last=1))
    # One frozen tensor, and two more for each of the seven checkpoints.
    keep = tk.Keep(last=9, max_bytes=11 * TENSOR)
    plan = registry.preview_policy("p/", keep)
    assert (decided(plan.removed), plan.bytes_freed) == ([0, 1], 4 * TENSOR)
    assert plan.warnings == ["Left out, having a policy of their own: own."]
    registry.apply_policy("p/", keep, expected=plan)
    assert (steps(registry, "p/own"), steps(registry, "p/plain")) == ([10, 11, 12], [2, 3])


def test_clearing_a_runs_policy_is_previewed_by_its_projects(registry):
    train(registry, "p/a", range(3), keep=tk.Keep(last=3))
    train(registry, "p/b", range(3))
    registry.set_policy("p/", tk.Keep(last=1))
    plan = registry.preview_policy("p/a", None)
    assert [str(each.checkpoint) for each in plan.removed] == ["p/a@0", "p/a@1"]
    registry.apply_policy("p/a", None, expected=plan)
    assert (steps(registry, "p/a"), steps(registry, "p/b")) == ([2], [0, 1, 2])


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda registry: registry.unpin("a@0"),
        lambda registry: registry.pin("a@1"),
        lambda registry: train(registry, "a", [4]),
        lambda registry: registry.record("a@1", {"loss": 0}),
    ],
    ids=["unpin", "pin", "save", "result"],
)
def test_nothing_is_changed_if_the_plan_has(registry, meanwhile):
    train(registry, "a", range(4), losses=[9, 9, 1, 9])
    registry.pin("a@0")
    keep = tk.Keep(last=1, best="loss:min")
    plan = registry.preview_policy("a", keep)
    meanwhile(registry)
    with pytest.raises(tk.PlanChangedError, match="Preview it again"):
        registry.apply_policy("a", keep, expected=plan)
    assert (registry.trash(), registry.policies()) == ([], {})


def test_a_version_is_kept_and_so_is_all_while_mlflow_does_not_answer(registry, mirrored):
    saved, keep = train(registry, "a", range(3)), tk.Keep(last=1)
    models = mirrored(registry)
    models.versions = None
    plan = registry.preview_policy("a", keep)
    assert plan.removed == []
    models.versions = {saved[0].id: "registered as m/1"}
    with pytest.raises(tk.PlanChangedError):
        registry.apply_policy("a", keep, expected=plan)
    assert decided(registry.apply_policy("a", keep).removed) == [1]


def test_after_a_rebuild_the_preview_knows_that_applying_turns_retention_on(registry):
    train(registry, "a", range(3))
    (disk.root(registry).parent / "catalog.db").unlink()
    registry = disk.reopened(registry)
    registry.rebuild()
    plan = registry.preview_policy("default/", tk.Keep(last=1))
    assert (decided(plan.removed), registry.status().retention_off) == ([0, 1], ["default/a"])
    registry.apply_policy("default/", tk.Keep(last=1), expected=plan)
    assert (steps(registry, "a"), registry.status().retention_off) == ([2], [])
