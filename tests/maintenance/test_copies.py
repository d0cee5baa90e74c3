"""A folder registry that is copied or moved, with its store inside it or outside."""

import shutil

import pytest

import tensorkeep as tk
from tensorkeep.catalog import schema
from tests.faults import disk
from tests.faults.states import steps, train
from tests.support import repo_of


def opened(folder, store=None):
    return tk.Registry(folder, store=store, mlflow=False)


def free_all_but_the_last(registry):
    registry.prune("a", keep=tk.Keep(last=1))
    registry.gc(empty_trash=True)


@pytest.fixture(params=["as named now", "by its absolute path"])
def original(request, tmp_path):
    """A folder with its store inside. The first release named such a store by its absolute path."""
    registry = opened(tmp_path / "original", tmp_path / "original/deep/bytes")
    train(registry, "a", range(3))
    if request.param == "by its absolute path":
        with repo_of(registry).database.gate() as tx:
            schema.update(tx, store=str(tmp_path / "original/deep/bytes"))
    return tmp_path / "original"


def test_a_copy_deletes_from_its_own_store(original, tmp_path):
    copy = opened(shutil.copytree(original, tmp_path / "copy"))
    free_all_but_the_last(copy)
    train(opened(original), "a", [3])
    assert [each.step for each in disk.assert_all_whole(opened(original))] == [0, 1, 2, 3]
    assert [each.step for each in disk.assert_all_whole(copy)] == [2]
    assert len(list(tmp_path.glob("copy/deep/bytes/manifests/*/*"))) == 1


def test_a_store_inside_the_folder_moves_with_it(original, tmp_path):
    moved = opened(original.rename(tmp_path / "moved"))
    assert len(disk.assert_all_whole(moved)) == 3
    train(moved, "a", [3])
    assert not original.exists()
    again = (tmp_path / "moved").rename(tmp_path / "again")
    assert opened(again, again / "deep/bytes").rebuild().checkpoints == 4


def test_a_copy_without_the_store_does_not_reach_for_the_originals(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("deep"))
    with pytest.raises(tk.ConflictError):
        free_all_but_the_last(opened(copy))
    assert len(disk.assert_all_whole(opened(original))) == 3


@pytest.mark.parametrize("outside", ["named", "linked", "in S3"])
def test_a_copy_whose_store_lies_outside_only_reads(tmp_path, request, outside):
    first, store = tmp_path / "first", tmp_path / "bytes"
    if outside == "in S3":
        store = request.getfixturevalue("s3_url")
    elif outside == "linked":
        first.mkdir(), store.mkdir(), (first / "store").symlink_to(store)
    saved = train(opened(first, None if outside == "linked" else store), "a", range(2))
    copy = opened(shutil.copytree(first, tmp_path / "copy", symlinks=True))
    for change in (lambda: free_all_but_the_last(copy), copy.rebuild):
        with pytest.raises(tk.ConflictError, match=f"belongs to the registry {first}.*read-only"):
            change()
    assert disk.assert_all_whole(copy) == disk.assert_all_whole(opened(first)) == saved


def test_a_folder_whose_store_lies_outside_may_move_and_a_copy_may_get_its_own(tmp_path):
    train(opened(tmp_path / "first", tmp_path / "bytes"), "a", range(2))
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    train(opened(tmp_path / "first"), "unrelated", [0])
    train(opened(moved), "a", [2])
    (tmp_path / "link").symlink_to(moved)
    opened(tmp_path / "link").pin("a@2")

    copy = shutil.copytree(moved, tmp_path / "copy")
    with pytest.raises(tk.ConflictError, match=f"belongs to the registry {moved}"):
        opened(copy).gc()
    opened(copy, shutil.copytree(tmp_path / "bytes", tmp_path / "more")).rebuild()
    free_all_but_the_last(opened(copy))
    assert (steps(opened(copy), "a"), len(disk.assert_all_whole(opened(moved)))) == ([2], 3)


def test_what_stayed_behind_when_the_store_moved_out_is_not_taken_for_it(registry, tmp_path):
    train(registry, "a", [0])
    opened(registry.url, shutil.copytree(disk.root(registry), tmp_path / "big/store")).rebuild()
    train(opened(registry.url), "a", [1])
    assert len(list(tmp_path.glob("big/store/manifests/*/*"))) == 2
