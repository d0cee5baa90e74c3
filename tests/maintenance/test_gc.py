import torch

import tensorkeep as tk
from tests.faults import disk
from tests.faults.states import TENSOR, assert_whole, noise, state, steps, train


def test_the_trash_is_freed_after_a_day_and_not_before(registry, wait):
    train(registry, "a", range(2))
    registry.remove("a@0")
    wait(23.9)
    assert (registry.gc().emptied, len(registry.trash())) == (0, 1)
    wait(0.2)
    before, report = disk.stored(registry, ""), registry.gc()
    assert (report.emptied, registry.trash()) == (1, [])
    assert report.bytes_freed == before - disk.stored(registry, "") > TENSOR


def test_a_pack_is_rewritten_once_it_is_mostly_dead(any_registry):
    registry = any_registry
    tensors = {name: noise(number) for number, name in enumerate("abc")}
    with registry.start_run("a", keep=tk.Keep(last=1)) as run:
        run.save(tensors, step=0)
    # Closed, so that the policy's first pruning, whose removals stay a day, has had nothing to do.
    with registry.start_run("a", resume=True) as run:
        for step in (1, 2):
            run.save({name: tensors[name] for name in "ab"}, step=step).result()
    assert (registry.gc().repacked, disk.stored(registry) // TENSOR) == (0, 3)
    with registry.start_run("a", resume=True) as run:
        for step in (3, 4):
            run.save({"a": tensors["a"]}, step=step).result()
    assert disk.stored(registry) // TENSOR == 1
    assert torch.equal(registry.load("a")["a"], tensors["a"])


def test_a_lease_keeps_what_is_in_the_trash(registry, cli):
    first, _ = train(registry, "a", range(2))
    registry.remove(first)
    with registry.lease(first):
        assert (
            "1 item stayed:\n  default/a@0: leased by" in cli(registry, "gc", "--empty-trash").err
        )
        assert registry.gc().stayed == []
        assert_whole(registry, first)
    assert registry.gc(empty_trash=True).emptied == 1


def test_what_was_registered_or_pinned_while_in_the_trash_comes_back(registry, mirrored):
    saved = train(registry, "a", range(3))
    models = mirrored(registry)
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))
    registry.pin("a@1")
    models.versions = None
    stayed = registry.gc(empty_trash=True).stayed
    assert {each.checkpoint.step: each.reasons for each in stayed} == {
        0: ("MLflow did not answer whether it is registered",),
        1: ("undeleted, since it is pinned",),
    }
    assert [each.checkpoint.step for each in registry.trash()] == [0]
    models.versions = {saved[0].id: "registered as m/1"}
    assert registry.gc(empty_trash=True).emptied == 0
    assert [each.slimmed for each in disk.assert_all_whole(registry)] == [False] * 3
    assert registry.audit()[-1].reason == "registered as m/1"


def test_what_is_undeleted_while_gc_looks_stays(registry, mirrored):
    train(registry, "a", range(2))
    models = mirrored(registry)
    registry.remove("a@0")
    models.meanwhile = lambda: registry.undelete("a@0")
    assert registry.gc(empty_trash=True).emptied == 0
    assert len(disk.assert_all_whole(registry)) == 2


def test_unknown_files_are_reported_and_never_deleted(registry):
    train(registry, "a", [0])
    names = ["notes.txt", f"manifests/0/{'0' * 20}.json", f"packs/0/{'0' * 20}-0.pack"]
    for name in names:
        (disk.root(registry) / name).parent.mkdir(exist_ok=True)
        (disk.root(registry) / name).write_text("mine")
    assert registry.gc(empty_trash=True).unknown == sorted(names)
    registry.rebuild()
    assert registry.gc(empty_trash=True).unknown == sorted(names)


def test_a_mark_that_was_written_late_is_cleared(registry):
    train(registry, "a", range(2))
    before = disk.files(registry, "marks")
    registry.remove("a@0")
    registry.gc(empty_trash=True)
    for path in before:
        path.touch()
    disk.assert_gc_leaves_no_debris(registry)


def test_removing_everything_leaves_no_bytes(registry):
    with registry.start_run("a") as run:
        for step, each in enumerate([{"empty": torch.empty(0)}, {"n": 1}, state(0), state(1)]):
            run.save(each, step=step)
    registry.compact()
    assert registry.gc().unknown == []
    assert registry.load("a@0")["empty"].shape == (0,)
    for step in steps(registry, "a"):
        registry.remove(f"a@{step}")
    registry.gc(empty_trash=True)
    assert disk.files(registry, "packs") == disk.files(registry, "manifests") == []


def test_weights_that_equal_an_optimizer_tensor_survive_slimming(registry):
    twin = state(0)
    twin["model"]["head"] = twin["optimizer"]["state"][0]["exp_avg"].clone()
    with registry.start_run("a") as run:
        run.save(twin, step=0)
        run.save(state(1), step=1)
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))
    registry.gc(empty_trash=True)
    assert torch.equal(registry.weights("a@0")["head"], twin["model"]["head"])


def test_usage_counts_shared_tensors_once_at_each_level(any_registry):
    registry = any_registry
    train(registry, "a", [0, 1, 2], project="p")
    train(registry, "b", [1], project="p")
    train(registry, "c", [3], project="q")
    registry.remove("p/a@0")
    assert [
        (
            u.project,
            u.run,
            u.checkpoints,
            *(n / TENSOR for n in (u.logical, u.stored, u.unique, u.trash)),
        )
        for u in registry.usage()
    ] == [
        (None, None, 4, 12, 7, 7, 2),
        ("p", None, 3, 9, 5, 4, 2),
        ("p", "a", 2, 6, 5, 2, 2),
        ("p", "b", 1, 3, 3, 0, 0),
        ("q", None, 1, 3, 3, 2, 0),
        ("q", "c", 1, 3, 3, 2, 0),
    ]
