"""Tags, notes, renames, runs in the trash, and where checkpoints came from."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.maintenance import folding
from tests.faults.states import assert_whole, state, steps, train


def actions(registry, target):
    return [event.action for event in registry.audit(target)]


def test_tags_and_a_note_are_set_changed_and_removed(anywhere, project):
    with anywhere.start_run(f"{project}/a", tags={"stage": "draft", "fold": 3}) as run:
        now = anywhere.annotate(run, tags={"stage": "<b>\0ü", "absent": None}, note="one\ntwo")
    assert (now.tags, now.note) == ({"stage": "<b>\0ü", "fold": "3"}, "one\ntwo")
    anywhere.start_run(f"{project}/a", resume=True, tags={"more": ""}).close()
    assert anywhere.annotate(run, tags={"stage": None}).note == "one\ntwo"
    now = anywhere.annotate(run, note="")
    assert (now.tags, now.note) == ({"fold": "3", "more": ""}, None)
    assert now == anywhere.annotate(run, tags={"fold": 3}) == anywhere.run(run)
    assert actions(anywhere, run) == ["annotate"] * 5


@pytest.mark.parametrize(
    "tags", [["a"], {"": "x"}, {1: "x"}, {"a": ["x"]}, {"mlflow.user": "x"}, {"a": "x" * 5001}]
)
def test_a_bad_tag_is_refused_and_starts_no_run(registry, tags):
    registry.start_run("a").close()
    with pytest.raises(tk.InvalidInputError, match=r"[Tt]ag"):
        registry.start_run("b", tags=tags)
    assert [run.name for run in registry.runs()] == ["a"]


def test_an_object_stands_for_its_run_and_not_for_a_later_one_of_its_name(anywhere, project):
    with anywhere.start_run(f"{project}/best") as closed:
        closed.save(state(0), step=0)
    listed = anywhere.run(closed)
    anywhere.rename(listed, "former")
    train(anywhere, "best", [5], project=project)
    assert [each.step for each in anywhere.checkpoints(closed)] == [0]
    assert anywhere.annotate(listed, note="Beaten.").name == "former"
    assert anywhere.remove_run(listed).name == "former"
    if not anywhere.url.startswith("http"):
        anywhere.gc(empty_trash=True)
        with pytest.raises(tk.NotFoundError, match="another run"):
            anywhere.remove_run(listed)
    assert [(run.name, run.note) for run in anywhere.runs(project)] == [("best", None)]


def test_a_renamed_run_keeps_its_things_and_its_old_name_is_anothers(anywhere, project):
    keep = tk.Keep(last=2)
    first, second = train(anywhere, "a", [0, 1], keep=keep, project=project)
    anywhere.remove(first)
    assert anywhere.rename(f"{project}/a", "b").ref == f"{project}/b"
    with pytest.raises(tk.NotFoundError, match=f"renamed .* is now {project}/b"):
        anywhere.run(f"{project}/a")
    assert anywhere.rename(f"{project}/b", f"{project}-x/").ref == f"{project}-x/b"

    train(anywhere, "a", [5], project=project)
    assert anywhere.get(second.ref).ref == f"{project}-x/b@id:{second.id}"
    assert_whole(anywhere, second)
    assert anywhere.policies(f"{project}-x/b") == {f"{project}-x/b": keep}
    assert actions(anywhere, f"{project}-x/b") == ["policy", "remove", "rename", "rename"]
    assert (anywhere.policies(f"{project}/a"), actions(anywhere, f"{project}/a")) == ({}, [])
    with pytest.raises(tk.NotFoundError, match="No checkpoint at step 0"):
        anywhere.get(f"{project}/a@0")
    with pytest.raises(tk.ConflictError, match="already"):
        anywhere.rename(f"{project}/a", f"{project}-x/b")


def test_a_training_follows_a_rename_by_another_process(anywhere, project, monkeypatch):
    monkeypatch.setattr("tensorkeep.api.run_calls.follow", lambda _: None)
    with anywhere.start_run(f"{project}/a", keep=tk.Keep(last=1)) as run:
        run.save(state(0), step=0).result()
        with pytest.raises(tk.ConflictError, match="is running"):
            anywhere.rename(run, f"{project}-x/")
        anywhere.rename(run, "b")
        train(anywhere, "a", [7, 8], project=project)
        assert run.save(state(1), step=1).result().run == "b"
        restored = run.restore({"step": None})
        assert (restored.step, run.name) == (1, "b")
        assert run.save(state(2), step=2).result().parents == ()
    assert (steps(anywhere, f"{project}/b"), steps(anywhere, f"{project}/a")) == ([2], [7, 8])


def test_a_run_goes_to_the_trash_and_comes_back_as_it_was(anywhere, project):
    name = f"{project}/a"
    train(anywhere, "a", range(3), losses=[3, 2, 1], project=project)
    with anywhere.start_run(name, resume=True) as run:
        run.attach(__file__)
    anywhere.prune(name, keep=tk.Keep(last=2, optimizer_last=1))

    def whole():
        lists = anywhere.checkpoints, anywhere.attachments, anywhere.trash, anywhere.run
        return [each(name) for each in lists], anywhere.history(name, "loss")

    before = whole()
    assert anywhere.remove_run(name, dry_run=True).checkpoints == 2
    assert whole() == before
    entry = anywhere.remove_run(name)
    assert anywhere.trashed_runs(f"{project}/") == [entry]
    assert (entry.expires - entry.removed).total_seconds() == 24 * 3600
    assert anywhere.runs(project) == anywhere.checkpoints(f"{project}/") == []
    for call in (anywhere.run, anywhere.get, lambda name: anywhere.rename(name, "b")):
        with pytest.raises(tk.NotFoundError, match=f"undelete --run {name}"):
            call(name)
    with pytest.raises(tk.ConflictError, match="is in the trash"):
        anywhere.start_run(name, resume=True)
    with pytest.raises(tk.ConflictError, match="undelete --run"):
        anywhere.undelete(before[0][0][0])
    with anywhere.start_run(name) as another:
        assert another.name == "a_1"

    anywhere.undelete_run(entry)
    assert whole() == before
    assert {"remove run", "undelete run"} < set(actions(anywhere, name))
    with pytest.raises(tk.NotFoundError, match="not in the trash"):
        anywhere.undelete_run(name)


def test_a_run_that_trains_or_is_protected_is_not_removed(anywhere, project):
    def refused(why):
        with pytest.raises(tk.ConflictError, match=why):
            anywhere.remove_run(run)

    with anywhere.start_run(f"{project}/a") as run:
        first, second = (run.save(state(step), step=step).result() for step in (0, 1))
        refused("is running")
    with anywhere.lease(first):
        refused("step 0: leased")
    anywhere.pin(second)
    refused("step 1: pinned")
    assert (steps(anywhere, run), anywhere.trash(run)) == ([0, 1], [])


def test_a_freed_run_leaves_no_rows_and_its_name_is_free(registry, monkeypatch):
    (saved,) = train(registry, "a", [0], losses=[1], keep=tk.Keep(last=1))
    registry.record(saved, {"acc": 1})
    registry.annotate("a", tags={"a": "b"})
    registry.remove_run("a")
    assert registry.gc().runs == 0
    monkeypatch.setattr("time.time", lambda: saved.created.timestamp() + 25 * 3600)
    report = registry.gc()
    assert (report.runs, report.unknown) == (1, [])

    with closing(sqlite3.connect(Path(registry.url, "catalog.db"))) as catalog:
        names = catalog.execute("SELECT name FROM sqlite_master WHERE name LIKE 'tk%'").fetchall()
        used = {name for (name,) in names if catalog.execute(f"SELECT 1 FROM {name}").fetchall()}
    assert used == {"tk_registry", "tk_events", "tk_tombstones"}
    files = [path for path in Path(registry.url, "store").rglob("*") if path.is_file()]
    assert sorted(path.parent.name for path in files) == ["heads", "store", "tombstones"]
    assert actions(registry, "a")[-3:] == ["remove", "remove run", "free run"]
    with registry.start_run("a") as run:
        assert (run.name, registry.run(run).tags, registry.audit(run)) == ("a", {}, [])


def test_a_long_training_keeps_few_tombstones_with_no_gc(registry, monkeypatch):
    monkeypatch.setattr(folding, "ROUTINE", 4)
    for step in range(20):
        train(registry, "a", [step], keep=tk.Keep(last=1), size=64)
    store = Path(registry.url, "store")
    lists = [path.read_text().split() for path in store.glob("tombstones/*")]
    loose = list(store.rglob("*.freed"))
    assert len(lists) <= 3
    assert len(loose) <= 4
    assert sum(map(len, lists)) + len(loose) == 18


def test_a_fine_tune_knows_its_parent_through_a_resume(anywhere, project):
    (parent,) = train(anywhere, "base", [3], project=project)
    with anywhere.start_run(f"{project}/tuned") as run:
        assert run.save(state(0), step=0).result().parents == ()
        run.restore({"step": None}, parent)
        assert run.save(state(1), step=1).result().parents == (parent.ref,)
    with anywhere.start_run(f"{project}/tuned", resume=True) as run:
        run.restore({"step": None})
        run.save(state(2), step=2)
    assert anywhere.get(f"{project}/tuned").parents == (parent.ref,)


def test_show_says_what_has_become_of_a_parent(registry, cli):
    (parent,) = train(registry, "base", [3])
    registry.average([parent], run="soup")
    registry.rename("base", "old")
    assert f"parents    {parent.ref} (old@3)" in cli(registry, "show", "soup").out
    registry.remove_run("old")
    assert "UTC: its run was removed)" in cli(registry, "show", "soup").out
    registry.gc(empty_trash=True)
    with pytest.raises(tk.NotFoundError, match=r"removed on 20.*: its run was removed") as gone:
        registry.get(parent)
    assert str(gone.value) in cli(registry, "show", "soup").out


def test_an_average_has_the_signature_that_eval_needs(anywhere, project):
    signature = tk.Signature(size=8)
    with anywhere.start_run(f"{project}/a", signature=signature) as run:
        run.save(torch.nn.Linear(1, 1), step=0)
    anywhere.average([f"{project}/a"], run=f"{project}/b")
    assert anywhere.run(f"{project}/b").signature == signature.to_dict()


def test_a_projects_token_follows_a_checkpoint_only_within_its_project(server, project):
    own, other = (server.client(scope="manage", project=p) for p in (project, f"{project}-x"))
    (saved,) = train(own, "a", [0], project=project)
    with pytest.raises(tk.InvalidInputError, match="reaches only"):
        own.rename(f"{project}/a", f"{project}-x/")
    server.registry.rename(f"{project}/a", f"{project}-x/")
    assert_whole(other, saved)
    for call in (own.get, own.load, own.remove):
        with pytest.raises(tk.NotFoundError, match="No checkpoint with id"):
            call(saved)
    with pytest.raises(tk.NotFoundError) as error:
        own.run(f"{project}/a")
    assert f"{project}-x" not in str(error.value)


def test_a_trainer_may_tag_but_not_rename_or_remove(server, project):
    trainer, reader = server.client(scope="train"), server.client(scope="read")
    (run := trainer.start_run(f"{project}/a")).close()
    assert trainer.annotate(run, note="x").note == "x"
    assert reader.remove_run(run, dry_run=True).name == "a"
    for call in (trainer.remove_run, lambda run: trainer.rename(run, "b"), reader.annotate):
        with pytest.raises(tk.InvalidInputError, match="--scope"):
            call(run)
