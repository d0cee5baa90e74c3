"""`copy`: what arrives, what does not, and what each side may have done meanwhile."""

import shutil
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tests.faults import disk
from tests.faults.states import TENSOR, noise, state, steps, train
from tests.states import assert_same
from tests.transfer.copying import KEEP, eventful, seen


def test_a_run_arrives_whole_by_way_of_a_server_and_postgresql(
    registry, other, server, project, postgres_url, tmp_path
):
    name = f"{project}/r"
    eventful(registry, name, tmp_path)
    original = seen(registry, name)
    assert registry.history(name, "fast", abandoned=True)
    served = server.client(scope="manage", project=project)
    postgres = tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)
    for source, target in (registry, served), (served, postgres), (postgres, other):
        report = source.copy(name, target)
        assert [each.step for each in report.checkpoints] == [1, 2, 3, 0]
        assert (report.runs, report.attachments, report.points) == (1, 1, 605)
        assert seen(target, name) == original
        assert source.copy(name, target) == tk.CopyReport(1, [], 0, 0, 0, 5, 0)
    assert other.get(name).step == 0
    assert other.config(name).api_key == "hunter2"
    assert other.policies() == {name: KEEP}


def test_only_what_is_missing_moves(registry, other):
    train(registry, "a", [1, 2])
    calls = []
    report = registry.copy("a", other, progress=lambda *at: calls.append(at))
    assert report.bytes_moved == 5 * TENSOR
    assert calls[-1] == (6 * TENSOR, 6 * TENSOR)
    assert calls == sorted(calls)
    train(registry, "a", [3])
    train(registry, "twin", [1])
    report = registry.copy(None, other)
    assert (report.bytes_moved, report.present, report.runs) == (2 * TENSOR, 2, 2)
    assert len(disk.assert_all_whole(other)) == 4


def test_small_tensors_are_fetched_together_and_large_ones_in_parts(registry, other, monkeypatch):
    weights = {f"w{n}": noise(n) for n in range(100)} | {"large": noise(7, size=(17 << 20) + 4)}
    with registry.start_run("a") as run:
        run.save(weights, step=1)
    sizes, contents = [], backend_of(registry).bytes

    def read(checkpoint, wanted, original=contents.read):
        sizes.append(sum(len(each.into) for each in wanted))
        original(checkpoint, wanted)

    monkeypatch.setattr(contents, "read", read)
    registry.copy("a", other)
    assert sorted(sizes) == [(1 << 20) + 4, 100 * TENSOR, 16 << 20]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in other.load("a").items())


def test_checkpoints_keep_their_order_whichever_comes_first(registry, other):
    saved = train(registry, "a", [5, 6]) + train(registry, "a", [1])
    assert registry.copy("a@latest", other).checkpoints == [saved[2]]
    registry.copy(saved[0], other)
    assert steps(other, "a") == [5, 1]
    train(other, "a", [2])
    registry.copy("a", other)
    assert steps(other, "a") == [5, 6, 1, 2]


def test_slimmed_and_compacted_checkpoints_arrive_and_the_trash_does_not(registry, other):
    train(registry, "a", range(4))
    registry.prune("a", keep=tk.Keep(last=3, optimizer_last=1))
    assert registry.compact().tensors
    registry.copy("a", other)
    found = disk.assert_all_whole(other)
    assert [(c.step, c.slimmed) for c in found] == [(1, True), (2, True), (3, False)]
    with pytest.raises(tk.NotFoundError, match="in the trash"):
        registry.copy(registry.trash()[0].checkpoint, other)


def test_a_copy_survives_maintenance_and_the_loss_of_either_catalog(registry, other):
    train(registry, "a", range(3))
    registry.pin("a@1")
    registry.prune("a", keep=tk.Keep(last=3, optimizer_last=2))
    registry.copy("a", other)
    expected = registry.checkpoints("a")
    disk.assert_gc_leaves_no_debris(other)
    assert other.compact().tensors
    assert other.verify().ok
    other = disk.lose_catalog(other)
    assert other.rebuild().problems == []
    disk.assert_gc_leaves_no_debris(other)
    assert disk.assert_all_whole(other) == expected

    train(registry, "a", [3])
    assert len(registry.copy("a", other).checkpoints) == 1
    assert other.attempts("a") == registry.attempts("a")
    registry = disk.lose_catalog(registry)
    registry.rebuild()
    train(registry, "a", [4])
    registry.copy("a", other)
    assert [each.step for each in disk.assert_all_whole(other)] == [0, 1, 2, 3, 4]


def test_what_the_target_has_removed_does_not_come_back(registry, other):
    train(registry, "a", range(3))
    registry.pin("a@1")
    registry.copy("a", other)
    other.remove("a@0")
    other.unpin("a@1")
    other.prune("a", keep=tk.Keep(last=2, optimizer_last=1))

    def assert_nothing_returns(target):
        assert registry.copy("a", target) == tk.CopyReport(1, [], 0, 0, 0, 2, 1)
        found = [(c.step, c.pinned, c.slimmed) for c in target.checkpoints("a")]
        assert found == [(1, False, True), (2, False, False)]

    assert_nothing_returns(other)
    other.gc(empty_trash=True)
    assert_nothing_returns(other)
    other = disk.lose_catalog(other)
    other.rebuild()
    assert_nothing_returns(other)


def test_a_copy_removes_nothing_and_brings_later_pins_and_results(registry, other):
    train(registry, "a", [0, 1], keep=tk.Keep(last=2))
    registry.record("a@1", {"x": 1, "y": 1})
    registry.copy("a", other)
    registry.pin("a@1")
    other.record("a@1", {"y": 2, "z": 2})
    registry.record("a@1", {"x": 3})
    train(registry, "a", [2, 3])
    registry.copy("a", other)
    assert (steps(registry, "a"), steps(other, "a")) == ([1, 2, 3], [0, 1, 2, 3])
    assert other.get("a@1").pinned
    assert other.get("a@1").metrics == {"x": 3, "y": 2, "z": 2}


def test_the_policy_that_was_set_last_wins(registry, other):
    train(registry, "a", [0], keep=tk.Keep(last=1))
    registry.copy("a", other)
    other.set_policy("a", tk.Keep(last=50))
    train(registry, "a", [1], keep=tk.Keep(last=1))
    registry.copy("a", other)
    assert other.policies() == {"default/a": tk.Keep(last=50)}
    other.copy("a", registry)
    assert registry.policies() == {"default/a": tk.Keep(last=50)}
    registry.set_policy("a", None)
    registry.copy("a", other)
    assert other.policies() == {}


def test_a_projects_policy_goes_along_unless_it_would_prune_other_runs(registry, other, caplog):
    for project in "pq":
        train(registry, f"{project}/a", [0])
        registry.set_policy(f"{project}/", tk.Keep(last=1))
    train(other, "q/theirs", [0, 1])
    registry.copy("p/a", other)
    assert other.policies() == {}
    registry.copy(None, other)
    assert other.policies() == {"p/": tk.Keep(last=1)}
    assert "policy of q/ was not copied" in caplog.text


def test_a_run_trains_on_in_the_target_and_is_copied_back(registry, other, tmp_path):
    eventful(registry, "a", tmp_path)
    registry.copy("a", other)
    with other.start_run("a", resume=True) as run:
        run.restore({"step": 0})
        run.log({"fast": 8.0}, step=1)
        run.save(state(9), step=9)
    later = seen(other, "a")
    registry.copy("a", other)
    assert seen(other, "a") == later
    assert [each.step for each in other.copy("a", registry).checkpoints] == [9]
    assert seen(registry, "a") == later


def test_an_unrelated_run_of_the_name_is_a_conflict_and_the_others_are_copied(registry, other):
    for name in "ab":
        train(registry, name, [0])
    train(other, "a", [0])
    before = seen(other, "a")
    with pytest.raises(tk.ConflictError, match="run default/a that is unrelated"):
        registry.copy(None, other)
    assert seen(other, "a") == before
    assert steps(other, "b") == [0]


def test_a_run_that_was_resumed_on_both_sides_is_a_conflict(registry, other):
    train(registry, "a", [0])
    registry.copy("a", other)
    train(registry, "a", [1])
    train(other, "a", [2])
    with pytest.raises(tk.ConflictError, match="resumed both"):
        registry.copy("a", other)
    assert steps(other, "a") == [0, 2]


def test_a_copy_never_takes_a_run_from_its_trainer(registry, other):
    with registry.start_run("a") as run:
        run.save(state(0), step=0)
        registry.copy("a", other)
        other.copy("a", registry)
        train(other, "a", [5])
        with pytest.raises(tk.ConflictError, match="is training in the target"):
            other.copy("a", registry)
        run.save(state(1), step=1).result()
    assert steps(registry, "a") == [0, 1]


def test_a_damaged_checkpoint_is_not_copied_and_the_others_are(registry, other):
    saved = train(registry, "a", range(3))
    disk.damage(registry, disk.blobs_of(registry, saved[1])["head"])
    with pytest.raises(tk.CorruptError, match="default/a@1 is damaged"):
        registry.copy("a", other)
    assert [each.step for each in disk.assert_all_whole(other)] == [0, 2]
    assert other.gc().bytes_freed == 0


def test_a_registry_is_not_copied_onto_itself_but_onto_a_duplicate(registry, server, tmp_path):
    train(registry, "a", [0])
    (tmp_path / "link").symlink_to(registry.url)
    pairs = (registry, registry), (registry, tmp_path / "link"), (server.registry, server.client())
    for source, target in pairs:
        with pytest.raises(tk.InvalidInputError, match="the copy would come from"):
            source.copy(None, target)
    duplicate = tk.Registry(shutil.copytree(registry.url, tmp_path / "duplicate"), mlflow=False)
    train(registry, "a", [1])
    assert len(registry.copy("a", duplicate).checkpoints) == 1


def test_bad_arguments_create_nothing(registry, other):
    train(registry, "a", [0])
    for target in ("b", "p/", "a@7"):
        with pytest.raises(tk.NotFoundError):
            registry.copy(target, other)
    for target, to in ("a", None), ("a", ""), ("a", "s3://bucket"), ("", other), (7, other):
        with pytest.raises(tk.InvalidInputError):
            registry.copy(target, to)
    with pytest.raises(tk.InvalidInputError, match="one checkpoint"):
        registry.copy("a@0", other, watch=True)
    assert not Path(other.url).exists()


def test_a_registry_of_the_first_format_can_be_copied(other, tmp_path):
    fixture = Path(__file__).parents[1] / "compatibility" / "format-1"
    old = tk.Registry(shutil.copytree(fixture, tmp_path / "old"), mlflow=False)
    assert old.copy(None, other).checkpoints
    for run in old.runs():
        assert other.attempts(run) == old.attempts(run)
        assert other.checkpoints(run) == old.checkpoints(run)
        for each in old.checkpoints(run):
            assert_same(other.load(each), old.load(each))


def test_the_command_says_what_it_did(registry, other, cli, tmp_path):
    eventful(registry, "a", tmp_path)
    assert cli(other, "init", "--mlflow", "off").code == 0
    assert len(cli(registry, "copy", "a@1", other.url, "--json").json["checkpoints"]) == 1
    out = cli(registry, "copy", "--all", other.url).out
    assert out.startswith(f"Copied 3 checkpoints and 1 attachment of 1 run to {other.url}, moving")
    assert "is up to date with 1 run" in cli(registry, "copy", "default/", other.url).out
    forgot = cli(registry, "copy", other.url)
    assert (forgot.code, "--all URL" in forgot.err) == (1, True)
