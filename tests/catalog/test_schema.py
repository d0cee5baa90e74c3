import multiprocessing
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import tensorkeep as tk
from tensorkeep.catalog import tables
from tensorkeep.store import manifest
from tests.states import assert_same, saved
from tests.support import repo_of


def test_the_revisions_make_exactly_the_tables(any_registry):
    any_registry.start_run("r").close()
    with repo_of(any_registry).read() as tx:
        options = {"version_table": tables.VERSION_TABLE, "compare_type": True}
        context = MigrationContext.configure(tx.connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
    config = Config()
    config.set_main_option("script_location", "tensorkeep_migrations:.")
    assert ScriptDirectory.from_config(config).get_current_head() == tables.REVISION


def start(url, barrier, names):
    barrier.wait()
    with tk.Registry(url, mlflow=False).start_run("same") as run:
        names.put(run.name)


def test_eight_processes_create_one_registry_and_get_eight_names(tmp_path):
    import tensorkeep.api.run  # noqa: F401  (the children then start level)

    context = multiprocessing.get_context("fork")
    barrier, names = context.Barrier(8), context.Queue()
    children = [
        context.Process(target=start, args=(tmp_path / "r", barrier, names)) for _ in range(8)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
    assert {names.get() for _ in children} == {"same", *(f"same_{n}" for n in range(1, 8))}


def test_reading_a_registry_that_does_not_exist_creates_nothing(tmp_path):
    registry = tk.Registry(tmp_path / "typo")
    for call in (registry.runs, registry.gc, registry.verify, registry.rebuild, registry.prune):
        with pytest.raises(tk.NotFoundError, match="typo"):
            call()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["plain", "with space, #hash? and 100%"])
def test_a_folder_can_be_moved(tmp_path, name):
    state = {"w": torch.randn(100, 100)}
    saved(tk.Registry(tmp_path / "first", mlflow=False), state)
    moved = tk.Registry(shutil.move(tmp_path / "first", tmp_path / name))
    assert_same(moved.load("run"), state)
    saved(moved, state, step=1)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_catalog_remembers_its_store(tmp_path):
    saved(tk.Registry(tmp_path / "r", store=tmp_path / "bytes", mlflow=False), {"w": torch.ones(2)})
    assert tk.Registry(tmp_path / "r").load("run")["w"].tolist() == [1, 1]
    with pytest.raises(tk.ConflictError, match="keeps its bytes in"):
        tk.Registry(tmp_path / "r", store=tmp_path / "other").runs()
    with pytest.raises(tk.ConflictError, match="belongs to a registry"):
        tk.Registry(tmp_path / "second", store=tmp_path / "bytes").start_run("r")


def test_a_newer_catalog_or_store_is_refused(registry, cli, monkeypatch):
    saved(registry, {"w": torch.ones(2)})
    folder = repo_of(registry).location.folder
    identity = folder / "store" / "tensorkeep.json"
    identity.write_text(identity.read_text().replace('"format": 2', '"format": 99'))
    with pytest.raises(tk.ConflictError, match=r"format 99.*Upgrade tensorkeep"):
        tk.Registry(folder).gc()
    monkeypatch.setattr(manifest, "FORMAT", 0)
    with pytest.raises(tk.ConflictError, match="format 1, which is newer"):
        tk.Registry(folder).load("run")
    with closing(sqlite3.connect(folder / "catalog.db")) as database, database:
        database.execute("UPDATE tensorkeep_version SET version_num = '9999'")
    for command in ("runs", "migrate", "init", "rebuild"):
        done = cli(folder, command)
        assert done.code == 1
        assert "format 9999, which is newer" in done.err
