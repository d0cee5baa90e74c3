"""Opening a catalog of the first release, beside processes of that release and without them."""

import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import schema, tables, tokens
from tensorkeep.catalog.database import Database
from tests.compatibility import fixture
from tests.compatibility.test_formats import assert_whole
from tests.faults.processes import Child
from tests.faults.test_full_disk import volume  # noqa: F401
from tests.states import assert_same, saved
from tests.support import repo_of

_OBEY = """
import json, sys, torch, tensorkeep as tk
from tensorkeep.catalog import tokens
from tensorkeep.vault.vault import Vault
for line in sys.stdin:
    try:
        exec(line)
        print(json.dumps(None), flush=True)
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)
"""


class FirstRelease:
    """A process of the first release, which runs the lines that it is given."""

    def __init__(self, process):
        self._process = process

    def error_of(self, line):
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def do(self, *lines):
        for line in lines:
            assert self.error_of(line) is None


@pytest.fixture(scope="module")
def old(old_source):
    path = os.pathsep.join(map(str, (old_source, old_source.with_name("migrations"))))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _OBEY]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes) as process:
        yield FirstRelease(process)
        process.kill()


def format_1(place):
    return shutil.copytree(fixture.folder_of("0001"), place)


@pytest.fixture
def folder(tmp_path):
    return format_1(tmp_path / "old")


def revision(place):
    return schema.revision(Database(place / "catalog.db" if isinstance(place, Path) else place))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_format_1_registry_trains_on_with_no_command_in_between(folder):
    model = fixture.model(0)
    with tk.Registry(folder).start_run("p/run", config=fixture.CONFIG, resume=True) as run:
        assert run.restore({"model": model}).step == 3
        assert_same(model.state_dict(), fixture.model(3).state_dict())
        run.log({"loss": 0.125}, step=4)
        run.save({"model": fixture.model(4)}, step=4)
    assert revision(folder) == tables.REVISION
    registry = tk.Registry(folder)
    assert [each.step for each in registry.checkpoints("p/run")] == [0, 1, 3, 4]
    assert registry.history("p/run", "loss")[-1] == (4, 0.125)
    assert registry.verify().ok


def start(registry, say, barrier):
    barrier.wait()
    assert len(registry.checkpoints("p/run")) == 3
    with registry.start_run("new") as run:
        say(run.name)


def test_processes_that_race_to_upgrade_all_go_on(folder):
    barrier = multiprocessing.get_context("forkserver").Barrier(4)
    children = [Child(tk.Registry(folder), start, barrier) for _ in range(4)]
    names = []
    for child in children:
        with child:
            names.append(child.hear())
    assert sorted(names) == ["new", "new_1", "new_2", "new_3"]
    assert_whole(tk.Registry(folder))


def test_an_upgrade_that_fails_at_its_end_leaves_the_file_as_it_was(folder, monkeypatch):
    def failing(tx, apply=schema.apply_revisions):
        apply(tx)
        raise MemoryError

    before = files(folder)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(schema, "apply_revisions", failing)
        tk.Registry(folder).runs()
    assert files(folder) == before
    assert_whole(tk.Registry(folder))


def test_a_live_run_of_the_first_release_is_read_and_left_alone_until_it_ends(folder, old, cli):
    old.do(f"run = tk.Registry({str(folder)!r}).start_run('p/live')")
    registry = tk.Registry(folder)
    for step in range(3):
        old.do(f"run.save({{'w': torch.full([2], {step})}}, step={step}, background=False)")
        assert registry.load("p/live")["w"].tolist() == [step, step]
    assert registry.run("p/live").status == "running"
    assert registry.verify().ok

    why = "an older release has the live run p/live"
    for call in (lambda: registry.start_run("new"), lambda: registry.pin("p/run"), registry.gc):
        with pytest.raises(tk.ConflictError, match=why):
            call()
    for command in (["migrate"], ["rebuild"], ["token", "create", "t"]):
        assert why in cli(folder, *command).err
    assert revision(folder) == "0001"

    old.do("run.close()")
    assert saved(registry, {"w": torch.ones(2)}, "new") == registry.get("new")
    assert revision(folder) == tables.REVISION
    assert len(registry.checkpoints("p/live")) == 3


def test_a_live_job_of_the_first_release_holds_the_upgrade_up(folder, old):
    old.do(
        "from tensorkeep.vault.jobs import open_job",
        f"job = open_job(Vault({str(folder)!r}), 'compaction'); job.__enter__()",
    )
    with pytest.raises(tk.ConflictError, match=r"an older release has the live job \(compaction"):
        tk.Registry(folder).start_run("new")
    old.do("job.__exit__(KeyError, KeyError(), None)")
    tk.Registry(folder).start_run("new").close()


def test_a_run_of_the_first_release_that_died_holds_nothing_up(folder):
    with closing(sqlite3.connect(folder / "catalog.db")) as database, database:
        database.execute("UPDATE tk_runs SET status = 'running', expires = 1")
    assert tk.Registry(folder).run("p/run").status == "lost"
    assert revision(folder) == tables.REVISION


def test_the_first_release_changes_nothing_in_an_upgraded_registry(folder, old):
    old.do(
        f"url = {str(folder)!r}; opened = tk.Registry(url); opened.runs(); vault = Vault(url)",
        "secret = vault.changed(lambda tx: tokens.create(tx, 'theirs', 'read', None))",
        "open(url + '.secret', 'w').write(secret)",
    )
    registry, secret = tk.Registry(folder), folder.with_suffix(".secret").read_text()
    assert repo_of(registry).query(lambda tx: tokens.find(tx, secret)).name == "theirs"
    before = files(folder)

    refusal = old.error_of("tk.Registry(url).runs()")
    assert refusal.startswith("ConflictError")
    assert "Upgrade tensorkeep" in refusal
    for line in (
        "opened.start_run('new')",
        "opened.gc(empty_trash=True)",
        "opened.prune('p/run', keep=tk.Keep(last=1))",
        "opened.compact()",
        "opened.record('p/run', {'score': 1})",
        # Its server would show a token all secrets, whatever the token is meant to see.
        "vault.query(lambda tx: tokens.find(tx, secret))",
    ):
        assert old.error_of(line).startswith("UnavailableError"), line
    assert files(folder) == before


def test_this_release_stops_writing_once_a_later_one_has_upgraded(registry):
    saved(registry, {"w": torch.ones(2)})
    with closing(sqlite3.connect(Path(registry.url, "catalog.db"))) as database, database:
        database.execute(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(tk.ConflictError, match="Upgrade tensorkeep"):
        registry.remove("run")


def test_a_folder_that_cannot_be_written_still_reads(volume):  # noqa: F811
    registry = tk.Registry(folder := format_1(volume / "old"))
    subprocess.run(["mount", "-o", "remount,ro", volume], check=True)
    assert [each.step for each in registry.checkpoints("p/run")] == [0, 1, 3]
    assert_same(dict(registry.weights("p/run@1")), dict(fixture.model(1).state_dict()))
    assert registry.verify().ok
    assert backend_of(registry).admin.tokens() == []
    with pytest.raises(tk.UnavailableError, match=f"{folder}.*permissions"):
        registry.start_run("new")

    subprocess.run(["mount", "-o", "remount,rw", volume], check=True)
    assert revision(folder) == "0001"
    saved(tk.Registry(folder), {"w": torch.ones(2)}, "new")
    assert registry.load("new")["w"].tolist() == [1, 1]


def test_a_copy_recognises_its_original_without_upgrading_it(folder, tmp_path):
    with closing(sqlite3.connect(folder / "catalog.db")) as database, database:
        database.execute("UPDATE tk_registry SET store = ?", [str(folder / "store")])
    (tmp_path / "copy").mkdir()
    shutil.copy(folder / "catalog.db", tmp_path / "copy")
    with pytest.raises(tk.ConflictError, match=f"belongs to the registry {folder}"):
        tk.Registry(tmp_path / "copy").gc()
    assert revision(folder) == "0001"


def test_a_backup_from_before_the_upgrade_is_restored_and_rebuilt(folder):
    backup, registry = (folder / "catalog.db").read_bytes(), tk.Registry(folder)
    registry.undelete("p/run@2")
    saved(registry, {"w": torch.ones(2)}, "new")
    (folder / "catalog.db").write_bytes(backup)
    assert registry.rebuild().problems == []
    assert registry.load("new")["w"].tolist() == [1, 1]
    assert registry.policies() == {"p/run": fixture.KEEP}
    assert [each.step for each in registry.checkpoints("p/run")] == [0, 1, 2, 3]
    assert registry.verify().ok


def test_postgres_waits_for_migrate_which_waits_for_live_runs(postgres_url, tmp_path, old, cli):
    old.do(
        f"opened = tk.Registry({postgres_url!r}, store={str(tmp_path)!r}, mlflow=False)",
        "run = opened.start_run('live'); run.save({'w': torch.ones(2)}, step=1, background=False)",
    )
    registry = tk.Registry(postgres_url)
    with pytest.raises(tk.ConflictError, match=r"has schema 0001.*`tensorkeep migrate`"):
        registry.runs()
    refused = cli(postgres_url, "migrate")
    assert (refused.code, revision(postgres_url)) == (1, "0001")
    assert "an older release has the live run default/live" in refused.err

    old.do("run.close()")
    assert f"from schema 0001 to schema {tables.REVISION}" in cli(postgres_url, "migrate").out
    assert old.error_of("opened.remove('live')").startswith("UnavailableError")
    saved(registry, {"w": torch.zeros(2)}, "live", step=2)
    assert registry.load("live@1")["w"].tolist() == [1, 1]
