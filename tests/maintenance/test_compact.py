import torch

import tensorkeep as tk
from tensorkeep.maintenance.compact import recode
from tensorkeep.store.packs import BLOCK
from tests.faults import disk
from tests.faults.states import TENSOR, assert_whole, noise, train
from tests.support import repo_of


def bases(registry, run="a"):
    """By step, the step whose head is the base of its own; None for a raw one."""
    heads = {c.step: disk.blobs_of(registry, c)["head"] for c in registry.checkpoints(run)}
    owners = {blob.id: step for step, blob in heads.items()}
    return {step: blob.base and owners.get(blob.base, "gone") for step, blob in heads.items()}


def test_latest_best_pinned_and_registered_checkpoints_stay_raw(any_registry, mirrored):
    registry, keep = any_registry, tk.Keep(last=9, best="loss:min")
    saved = train(registry, "a", range(8), keep=keep, losses=[9, 1, 9, 9, 9, 9, 9, 9])
    registry.pin("a@3")
    mirrored(registry).versions = {saved[5].id: "registered"}
    before, report = disk.stored(registry), registry.compact()
    assert bases(registry) == {0: 1, 1: None, 2: 3, 3: None, 4: 5, 5: None, 6: 7, 7: None}
    assert report.tensors == 4
    assert report.bytes_freed == before - disk.stored(registry) > 4 * TENSOR / 2
    disk.assert_all_whole(registry)
    assert registry.verify().ok
    assert registry.compact() == tk.CompactReport(0, 0)


def test_tensors_that_do_not_pay_are_left_as_they_are(registry):
    chance = torch.Generator().manual_seed(0)
    with registry.start_run("a") as run:
        for step in range(3):
            random = torch.randint(256, [TENSOR], dtype=torch.uint8, generator=chance)
            run.save(
                {"w": random, "tiny": torch.tensor([step]), "grows": noise(0)[step:]}, step=step
            )
    before = disk.files(registry, "packs")
    assert registry.compact() == tk.CompactReport(0, 0)
    assert disk.files(registry, "packs") == before


def test_a_frozen_backbone_is_stored_once_beside_what_changed(registry):
    backbone = noise(0, size=64 * TENSOR)
    with registry.start_run("a") as run:
        for step in range(5):
            run.save({"backbone": backbone, "head": noise(1) + step * 1e-5}, step=step)
    assert disk.stored(registry, "") <= (64 + 5) * TENSOR * 1.01
    registry.compact()
    assert disk.stored(registry, "") <= (64 + 3) * TENSOR
    assert torch.equal(registry.load("a@0")["backbone"], backbone)


def test_a_tensor_of_several_blocks_comes_back(registry):
    size = BLOCK + TENSOR
    first, _ = train(registry, "a", range(2), size=size)
    assert registry.compact().bytes_freed > size / 2
    assert_whole(registry, first, size)


def test_a_sliding_window_stays_bounded_when_each_save_is_followed_by_compaction(registry):
    for step in range(7):
        train(registry, "a", [step], keep=tk.Keep(last=3))
        before = disk.stored(registry)
        registry.compact()
        assert disk.stored(registry) <= before
        registry.gc(empty_trash=True)
        assert disk.stored(registry) < (1 + 3 * 2 + 0.1) * TENSOR
    disk.assert_all_whole(registry)


def test_a_delta_becomes_raw_again_when_its_base_stays_only_for_it(registry):
    train(registry, "a", range(2))
    registry.compact()
    registry.remove("a@1")
    registry.gc(empty_trash=True)
    assert bases(registry) == {0: "gone"}
    assert registry.compact().bytes_freed > 0
    assert (bases(registry), disk.stored(registry) // TENSOR) == ({0: None}, 3)
    disk.assert_all_whole(registry)


def test_a_checkpoint_that_was_pinned_as_a_delta_does_not_hold_up_older_ones(registry):
    train(registry, "a", range(3))
    registry.pin("a@0")
    registry.compact()
    registry.unpin("a@0")
    registry.pin("a@1")
    registry.compact()
    assert bases(registry) == {0: 2, 1: 2, 2: None}


def test_saving_a_compacted_state_again_makes_it_raw(registry):
    train(registry, "a", range(2))
    registry.compact()
    train(registry, "b", [0])
    assert bases(registry, "b") == {0: None}
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)


def test_a_long_run_gets_a_new_base_now_and_then(registry, monkeypatch):
    monkeypatch.setattr("tensorkeep.maintenance.compact.bases._REACH", 2)
    train(registry, "a", range(5))
    registry.compact()
    assert bases(registry) == {0: 1, 1: None, 2: 4, 3: 4, 4: None}


def test_a_damaged_checkpoint_is_left_and_the_rest_is_compacted(registry, caplog):
    saved = train(registry, "a", range(4))
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    registry.compact()
    assert bases(registry) == {0: 3, 1: None, 2: 3, 3: None}
    assert "default/a@1 was left as it is" in caplog.text


def overtaken(monkeypatch, action):
    """Do `action` after a compaction has written its deltas, and before it commits."""
    swap_in = recode.swap_in

    def late(*arguments):
        monkeypatch.setattr(recode, "swap_in", swap_in)
        action()
        return swap_in(*arguments)

    monkeypatch.setattr(recode, "swap_in", late)


def test_two_compactions_never_make_a_delta_of_a_delta(any_registry, monkeypatch):
    registry = any_registry
    heads = [disk.blobs_of(registry, each)["head"].id for each in train(registry, "a", range(6))]

    def code(step, base):
        return recode.to_deltas(
            repo_of(registry), {heads[step]: recode.DeltaBase(heads[base], 4, False)}
        )

    overtaken(monkeypatch, lambda: code(1, 2))
    code(0, 1)
    overtaken(monkeypatch, lambda: code(3, 4))
    code(4, 5)
    assert bases(registry) == {0: None, 1: 2, 2: None, 3: 4, 4: None, 5: None}
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)


def test_a_blob_whose_row_has_changed_is_not_swapped(registry, monkeypatch):
    first, _ = train(registry, "a", range(2))

    def save_it_again():
        disk.damage(registry, disk.blobs_of(registry, first)["head"])
        registry.verify()
        train(registry, "b", [0])

    overtaken(monkeypatch, save_it_again)
    assert registry.compact().tensors == 0
    assert bases(registry, "b") == {0: None}
    disk.assert_all_whole(registry)
