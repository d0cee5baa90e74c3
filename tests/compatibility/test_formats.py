import shutil
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tensorkeep as tk
from tensorkeep.catalog import tables
from tests.compatibility import fixture
from tests.states import assert_same, saved
from tests.support import repo_of


@pytest.fixture(params=[f"{number:04}" for number in range(1, int(tables.REVISION) + 1)])
def old(request, tmp_path):
    return tk.Registry(shutil.copytree(fixture.folder_of(request.param), tmp_path / "old"))


def assert_whole(registry):
    registry.undelete("p/run@2")
    found = registry.checkpoints("p/run")
    flags = [(each.step, each.pinned, each.slimmed) for each in found]
    assert flags == [(0, False, True), (1, True, False), (2, False, False), (3, False, False)]
    assert_same([each.metrics["loss"] for each in found], fixture.LOSSES)
    for step, checkpoint in enumerate(found):
        state = registry.load(checkpoint)
        assert_same(dict(registry.weights(checkpoint)), dict(fixture.model(step).state_dict()))
        assert_same(state["extras"], fixture.extras())
        assert_same(state.get("optimizer"), fixture.optimizer(step) if step else None)
    run = registry.run("p/run")
    assert (run.config, run.signature["size"]) == (fixture.CONFIG, [8, 8])
    assert registry.verify().ok
    assert [each.score for each in registry.runs("p", sort="loss:min")] == [0.25]
    assert registry.get("p/@best:loss:min").step == 1


def assert_tidied(registry):
    """What format 1 lacks."""
    tuned, saved = registry.run("q/tuned"), registry.get("q/tuned")
    parent = registry.get("p/run@1").ref
    assert (tuned.tags, tuned.note, saved.parents) == ({"stage": "draft"}, "ü", (parent,))
    assert registry.get(f"q/draft@id:{saved.id}") == saved
    assert [(a.name, a.samples) for a in registry.attachments()] == [("tensorkeep.json", False)]
    assert [each.ref for each in registry.trashed_runs()] == ["q/trashed"]
    registry.undelete_run("q/trashed")
    assert_same(dict(registry.weights("q/trashed")), dict(fixture.model(3).state_dict()))


def test_a_registry_of_each_revision_opens_whole_and_takes_more(old):
    assert_whole(old)
    assert_same([value for _, value in old.history("p/run", "loss")], fixture.LOSSES)
    assert old.policies() == {"p/run": fixture.KEEP}
    assert old.get("p/run@best:eval/accuracy:max").step == 2
    assert old.run("p/run").results == {"eval/accuracy": 0.75}
    assert [event.action for event in old.audit("p/run")][:3] == ["policy", "pin", "slim"]
    assert saved(old, fixture.model(4), "p/run", step=4) == old.get("p/run")


def test_a_store_of_each_revision_rebuilds_its_catalog(old):
    Path(old.url, "catalog.db").unlink()
    assert old.rebuild().problems == []
    assert_whole(old)


@pytest.mark.parametrize("catalog", ["kept", "lost"])
def test_what_was_tidied_under_the_second_revision_stays_so(tmp_path, catalog):
    registry = tk.Registry(shutil.copytree(fixture.folder_of("0002"), tmp_path / "old"))
    if catalog == "lost":
        Path(registry.url, "catalog.db").unlink()
        assert registry.rebuild().problems == []
    assert_tidied(registry)


def test_a_catalog_of_each_revision_gets_exactly_todays_tables(old):
    with repo_of(old).read() as tx:
        options = {"version_table": tables.VERSION_TABLE, "compare_type": True}
        context = MigrationContext.configure(tx.connection, opts=options)
        stale = "If the newest revision is unreleased, run `python -m tests.compatibility.fixture`."
        assert compare_metadata(context, tables.metadata) == [], stale
