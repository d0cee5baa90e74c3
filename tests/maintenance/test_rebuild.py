import shutil

import h5py
import pytest

import tensorkeep as tk
from tests.faults import disk
from tests.faults.states import assert_whole, decided, state, steps, train


def assert_read_only(registry, cause):
    before = disk.files(registry)
    for write in (
        lambda: registry.start_run("new"),
        lambda: registry.set_policy("default/", tk.Keep(last=1)),
        lambda: registry.gc(empty_trash=True),
        registry.compact,
    ):
        with pytest.raises(tk.ConflictError, match=f"{cause}.*tensorkeep rebuild"):
            write()
    assert disk.files(registry) == before


def test_a_lost_catalog_is_made_again_from_the_store(any_registry):
    registry = any_registry
    with registry.start_run("a", project="p", config={"lr": 0.1}) as run:
        for step in (5, 6, 7, 8, 9, 2):
            run.save(state(step), step=step, metrics={"loss": step / 2})
    registry.compact()
    registry.pin("p/a@6")
    registry.prune("p/a", keep=tk.Keep(last=4, optimizer_last=3))
    registry.gc(empty_trash=True)
    registry.prune("p/a", keep=tk.Keep(last=4, optimizer_last=2))
    removed = registry.remove("p/a@9")
    before = registry.checkpoints("p/a")

    registry = disk.lose_catalog(registry)
    assert_read_only(registry, "holds no catalog")
    report = registry.rebuild()
    assert (report.runs, report.checkpoints, report.trashed, report.problems) == (1, 4, 1, [])
    assert {"logged metrics", "retention policies", "the audit log"} <= set(report.lost)
    assert disk.assert_all_whole(registry) == before
    assert [(c.step, c.pinned, c.slimmed) for c in before] == [
        *((6, True, False), (7, False, True), (8, False, True), (2, False, False))
    ]
    assert registry.run("p/a").config == {"lr": 0.1}
    for ref in (removed, "p/a@8"):
        assert_whole(registry, back := registry.undelete(ref))
        assert not back.slimmed
    train(registry, "a", [3], project="p")
    assert steps(registry, "p/a") == [6, 7, 8, 9, 2, 3]
    disk.assert_gc_leaves_no_debris(registry)


def test_an_old_catalog_is_read_only_until_it_is_brought_up_to_date(any_registry):
    registry = any_registry
    train(registry, "a", range(3), keep=tk.Keep(last=3), losses=[1, 2, 3])
    backup = disk.Backup(registry)
    registry.pin("a@1")
    train(registry, "a", [3, 4, 5])
    train(registry, "b", [6])
    registry.gc(empty_trash=True)
    before = disk.everything(registry)

    backup.restore_catalog()
    assert_read_only(registry, "is older than")
    assert "is older than" in registry.verify().problems[0]
    assert steps(registry, "a") == [0, 1, 2]
    with pytest.raises(tk.ConflictError, match="is older than"):
        registry.load("a@1")
    report = registry.rebuild()
    assert (report.problems, report.lost[0]) == ([], "logged metrics since the backup")
    assert disk.assert_all_whole(registry) == before
    assert len(registry.history("a", "loss")) == 3
    disk.assert_gc_leaves_no_debris(registry)


@pytest.mark.parametrize("change", ["pin", "policy", "result"])
def test_a_backup_that_lacks_only_a_reason_to_keep_is_refused(registry, change):
    train(registry, "a", [0])
    backup = disk.Backup(registry)
    {
        "pin": lambda: registry.pin("a"),
        "policy": lambda: registry.set_policy("a", tk.Keep(last=9)),
        "result": lambda: registry.record("a", {"acc": 1}),
    }[change]()
    backup.restore_catalog()
    assert_read_only(registry, "is older than")


def test_retention_is_off_after_a_rebuild_until_a_policy_is_set(registry):
    train(registry, "a", [0], keep=tk.Keep(last=1))
    assert registry.rebuild().lost == []
    train(registry, "a", [1, 2], keep=tk.Keep(last=1))
    plan = registry.prune()
    assert (plan.removed, registry.status().retention_off) == ([], ["default/a"])
    assert "Retention is off for default/a" in plan.warnings[0]
    registry.set_policy("a", tk.Keep(last=1))
    assert decided(registry.prune().removed) == [0, 1]


def test_a_run_that_saved_since_the_backup_does_not_count_as_idle(registry, wait):
    keep = tk.Keep(last=3, idle="2d")
    train(registry, "a", [0], keep=keep)
    backup = disk.Backup(registry)
    wait(72)
    train(registry, "a", [1])
    backup.restore_catalog()
    registry.rebuild()
    registry.set_policy("a", keep)
    assert registry.prune().removed == []


def test_attached_samples_come_back_and_no_policy_takes_them(registry, tmp_path):
    with h5py.File(path := tmp_path / "samples.h5", "w") as file:
        file["label"] = [1, 2, 3]
    with registry.start_run("a") as run:
        run.attach_samples(path)
    train(registry, "a", range(2), keep=tk.Keep(last=1, max_bytes=1))
    registry.gc(empty_trash=True)
    registry = disk.lose_catalog(registry)
    assert registry.rebuild().checkpoints == 1
    (attachment,) = registry.attachments("a")
    assert registry.attachment_path(attachment).read_bytes() == path.read_bytes()


def test_another_registrys_catalog_harms_neither_store(registry, tmp_path):
    saved = train(registry, "a", range(2))
    other = tk.Registry(tmp_path / "other", mlflow=False)
    train(other, "b", range(5, 9))
    shutil.copy(tmp_path / "other/catalog.db", tmp_path / "registry/catalog.db")
    assert_read_only(registry, "does not belong to")
    with pytest.raises(tk.ConflictError, match=r"another registry's.*set it aside"):
        registry.rebuild()
    registry = disk.lose_catalog(registry)
    assert registry.rebuild().problems == []
    assert disk.assert_all_whole(registry) == saved
    disk.assert_gc_leaves_no_debris(registry)
    assert len(disk.assert_all_whole(other)) == 4


@pytest.mark.parametrize("identified", [True, False])
def test_a_catalog_in_use_is_not_rebuilt_from_another_registrys_store(
    any_registry, tmp_path, cli, identified
):
    train(any_registry, "a", [0])
    any_registry.pin("a")
    recorded = any_registry.record("a", {"dice": 0.9})
    other = tk.Registry(tmp_path / "other", mlflow=False)
    train(other, "b", [5])
    (tmp_path / "other/catalog.db").unlink()
    if not identified:
        (disk.root(other) / "tensorkeep.json").unlink()
    before = disk.files(other)

    done = cli(any_registry, "rebuild", "--store", disk.root(other))
    assert (done.code, "another registry's" in done.err) == (1, True)
    assert disk.files(other) == before
    assert disk.assert_all_whole(disk.reopened(any_registry)) == [recorded]
    assert any_registry.status().retention_off == []


def test_a_catalog_with_no_runs_takes_any_store(postgres_url, registry, tmp_path, cli):
    saved = train(registry, "a", [0])
    assert cli(postgres_url, "init", "--store", tmp_path / "empty", "--mlflow", "off").code == 0
    assert cli(postgres_url, "rebuild", "--store", disk.root(registry)).code == 0
    assert disk.assert_all_whole(tk.Registry(postgres_url)) == saved


def test_a_stale_copy_of_the_store_does_not_replace_one_that_is_there(registry, tmp_path):
    train(registry, "a", [0])
    shutil.copytree(disk.root(registry), tmp_path / "copy")
    train(registry, "a", [1])
    moved = tk.Registry(registry.url, store=tmp_path / "copy", mlflow=False)
    with pytest.raises(tk.ConflictError, match="lacks checkpoints"):
        moved.rebuild()
    assert steps(registry, "a") == [0, 1]
    shutil.rmtree(disk.root(registry))
    assert len(moved.rebuild().problems) == 1
    assert [each.step for each in disk.assert_all_whole(moved)] == [0]


def test_a_process_that_missed_a_move_of_the_store_writes_no_more_to_the_old(registry, tmp_path):
    train(registry, "a", [0])
    store = shutil.copytree(disk.root(registry), tmp_path / "new")
    tk.Registry(registry.url, store=store, mlflow=False).rebuild()
    with pytest.raises(tk.ConflictError, match="moved to another store"):
        train(registry, "a", [1])


def test_a_store_that_is_not_mounted_is_not_taken_for_an_empty_one(registry, tmp_path):
    saved = train(registry, "a", [0])
    disk.root(registry).rename(tmp_path / "away")
    assert_read_only(registry, "is not this registry's store")
    with pytest.raises(tk.NotFoundError, match="holds no store to rebuild from"):
        registry.rebuild()
    (tmp_path / "away").rename(disk.root(registry))
    assert disk.assert_all_whole(registry) == saved


def test_a_damaged_catalog_or_identity_names_the_remedy(registry, tmp_path):
    saved = train(registry, "a", [0])
    (disk.root(registry) / "tensorkeep.json").write_text("{")
    (tmp_path / "registry/catalog.db").write_bytes(b"x" * 5000)
    with pytest.raises(tk.CorruptError, match="Move that file aside"):
        registry.rebuild()
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    assert disk.assert_all_whole(registry) == saved
    disk.assert_gc_leaves_no_debris(registry)


def test_lost_markers_cost_nothing_while_the_catalog_knows_them(registry):
    train(registry, "a", range(2))
    registry.pin("a@0")
    before = disk.everything(registry)
    shutil.rmtree(disk.root(registry) / "marks")
    assert registry.rebuild().problems == []
    assert disk.assert_all_whole(registry) == before
    shutil.rmtree(disk.root(registry) / "marks")
    assert "no commit markers" in disk.lose_catalog(registry).rebuild().problems[0]


def test_a_damaged_manifest_is_reported_and_its_files_are_left_alone(registry):
    saved = train(registry, "a", range(3))
    manifest = disk.manifest_file(registry, saved[1])
    disk.flip(manifest, 100)
    (problem,) = registry.rebuild().problems
    assert f"{saved[1].id} cannot be recovered" in problem
    assert len(registry.gc(empty_trash=True).unknown) == 3
    disk.flip(manifest, 100)
    assert registry.rebuild().problems == []
    assert disk.assert_all_whole(registry) == saved


def test_a_missing_pack_is_reported_and_never_gives_wrong_weights(registry):
    saved = train(registry, "a", range(2))
    (disk.root(registry) / disk.blobs_of(registry, saved[1])["head"].pack).unlink()
    registry = disk.lose_catalog(registry)
    assert registry.rebuild().problems == [
        "default/a@1 lacks tensors; `tensorkeep verify` names them"
    ]
    with pytest.raises(tk.CorruptError):
        registry.load("a@1")
    assert [each.tensors for each in registry.verify().damaged] == [["model/head"]]


def test_tombstones_keep_removed_checkpoints_from_coming_back(registry, tmp_path):
    train(registry, "a", range(3))
    shutil.copytree(disk.root(registry), tmp_path / "copy")
    registry.prune("a", keep=tk.Keep(last=2, optimizer_last=1))
    registry.gc(empty_trash=True)
    before = disk.everything(registry)
    shutil.copytree(tmp_path / "copy", disk.root(registry), dirs_exist_ok=True)
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    assert (disk.assert_all_whole(registry), registry.trash()) == (before, [])
    disk.assert_gc_leaves_no_debris(registry)


def test_a_spare_copy_that_a_killed_collector_left_is_freed_after_a_rebuild(registry):
    train(registry, "a", range(2))
    registry.compact()
    for number, path in enumerate(disk.files(registry, "packs")):
        shutil.copy(path, path.with_name(f"{path.parent.name * 20}-{number}.pack"))
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)


def test_a_handle_that_outlives_a_full_restore_still_marks_its_saves(registry, tmp_path):
    train(registry, "a", [0])
    backup = disk.Backup(registry, tmp_path / "backup")
    train(registry, "a", [1, 2])
    backup.restore()
    train(registry, "a", [3])
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    assert steps(registry, "a") == [0, 3]


def test_a_store_that_is_older_than_its_catalog_is_found_out(registry, tmp_path):
    train(registry, "a", [0])
    backup = disk.Backup(registry, tmp_path / "backup")
    (newer,) = train(registry, "a", [1])
    backup.restore_store()
    assert [each.checkpoint for each in registry.verify().damaged] == [newer]
    assert len(registry.rebuild().problems) == 1
    assert [each.step for each in disk.assert_all_whole(registry)] == [0]
