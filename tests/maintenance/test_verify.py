import errno
import os

import pytest

import tensorkeep as tk
from tensorkeep.maintenance.verify import verify
from tests.faults import disk
from tests.faults.states import train
from tests.support import repo_of


def struck(report):
    return [(str(each.checkpoint), each.tensors) for each in report.damaged]


def test_a_sound_registry_is_read_in_full(registry):
    train(registry, "a", range(2))
    seen = []
    report = registry.verify(progress=lambda done, total: seen.append((done, total)))
    assert report.ok
    assert seen[-1] == (report.bytes_checked, disk.stored(registry)) == (seen[-1][1],) * 2


def test_each_damaged_checkpoint_and_tensor_is_named(any_registry):
    registry = any_registry
    saved = train(registry, "a", range(3)) + train(registry, "b", [1])
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    disk.manifest_file(registry, saved[2]).unlink()
    (disk.root(registry) / disk.blobs_of(registry, saved[0])["moment"].pack).unlink()
    report = registry.verify()
    assert not report.ok
    assert struck(report) == [
        ("default/a@0", ["optimizer/state/0/exp_avg"]),
        ("default/a@1", ["model/head"]),
        ("default/a@2", []),
        ("default/b@1", ["model/head"]),
    ]


def test_damage_to_a_base_strikes_its_deltas_and_a_new_save_of_it_heals_them(registry):
    saved = train(registry, "a", range(2))
    registry.compact()
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    assert [each.checkpoint for each in registry.verify().damaged] == saved
    train(registry, "b", [1])
    assert registry.verify().ok
    disk.assert_all_whole(registry)


@pytest.mark.parametrize("finder", ["read", "verify", "verify, then rebuild"])
def test_a_blob_known_to_be_damaged_is_written_again(registry, finder):
    (saved,) = train(registry, "a", [0])
    disk.damage(registry, disk.blobs_of(registry, saved)["frozen"])
    if finder == "read":
        with pytest.raises(tk.CorruptError):
            registry.load(saved)
    else:
        assert not registry.verify().ok
    if "rebuild" in finder:
        registry.rebuild()
    train(registry, "a", [1])
    assert len(disk.assert_all_whole(registry)) == 2


def test_a_pack_with_a_damaged_index_is_reported_and_gc_rewrites_it(registry):
    train(registry, "a", [0])
    disk.flip(disk.files(registry, "packs")[0], -30)
    report = registry.verify()
    assert (report.damaged, len(report.problems)) == ([], 1)
    assert registry.gc().repacked == 1
    assert registry.verify().ok


def test_lost_markers_are_written_again(registry):
    train(registry, "a", range(2))
    markers = disk.files(registry, "marks")
    markers[0].unlink()
    assert registry.verify().ok
    assert disk.files(registry, "marks") == markers


def test_partial_checks_take_the_packs_in_turn(registry):
    saved = train(registry, "a", range(2))
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    reports = [verify(repo_of(registry), fraction=0.01) for _ in range(4)]
    assert sum(each.bytes_checked for each in reports) == disk.stored(registry)
    assert [each.ok for each in reports[:2]] == [True, True]
    assert struck(reports[-1]) == [("default/a@1", ["model/head"])]


def test_a_pack_that_cannot_be_read_does_not_hide_the_others(registry, monkeypatch):
    saved = train(registry, "a", range(2))
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    name = disk.blobs_of(registry, saved[0])["moment"].pack
    inode, preadv = (disk.root(registry) / name).stat().st_ino, os.preadv

    def bad_sector(descriptor, *arguments):
        if os.fstat(descriptor).st_ino == inode:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", bad_sector)
    report = registry.verify()
    assert struck(report) == [("default/a@1", ["model/head"])]
    assert f"{name} was not checked" in report.problems[0]
