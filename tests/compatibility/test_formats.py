import shutil
from pathlib import Path

import pytest

import tensorkeep as tk
from tensorkeep.settings import FORMAT
from tests.compatibility import fixture
from tests.states import assert_same, saved


@pytest.fixture(params=range(1, FORMAT + 1))
def old(request, tmp_path, cli):
    folder = shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "old")
    assert cli(folder, "migrate").code == 0
    return tk.Registry(folder)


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


def test_a_registry_of_each_format_opens_whole_and_takes_more(old):
    assert_whole(old)
    assert_same([value for _, value in old.history("p/run", "loss")], fixture.LOSSES)
    assert old.policies() == {"p/run": fixture.KEEP}
    assert old.get("p/run@best:eval/accuracy:max").step == 2
    assert [event.action for event in old.audit()][:3] == ["policy", "pin", "slim"]
    assert saved(old, fixture.model(4), "p/run", step=4) == old.get("p/run")


def test_a_store_of_each_format_rebuilds_its_catalog(old):
    Path(old.url, "catalog.db").unlink()
    assert old.rebuild().problems == []
    assert_whole(old)
