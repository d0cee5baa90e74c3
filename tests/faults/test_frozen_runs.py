"""Processes that are frozen while their run is tagged, removed or freed, and then go on."""

import pytest

import tensorkeep as tk
from tensorkeep.catalog import tables
from tensorkeep.store import tombstones
from tests.faults import disk
from tests.faults.processes import STRESS, Child, freeze, preceded
from tests.faults.sites import DIRECT, at
from tests.faults.states import state, train
from tests.faults.test_frozen import freeze_at
from tests.support import repo_of

HALF_WRITTEN = "a file half written"


def frozen_trainer(registry, say, moment):
    errors = []
    run = registry.start_run("a")
    run.save(state(0), step=0).result()
    freeze(say) if moment is None else freeze_at(moment, say)
    for call in (
        lambda: run.save(state(1), step=1, metrics={"loss": 1}, background=False),
        lambda: run.log_samples("masks", {"mask": state(1)["model"]["head"]}, step=1),
        run.close,
    ):
        try:
            call()
        except tk.TensorkeepError as error:
            errors.append(str(error))
    say(errors)


@at([*DIRECT, "server"], ["sqlite", "server"])
@pytest.mark.parametrize("freed", [False, True])
def test_a_trainer_that_wakes_to_find_its_run_removed_harms_no_other(site, freed, tmp_path, tally):
    registry, said = site.registry, "removed for good" if freed else "is in the trash"
    if freed and site.servers:
        said = "does not know this start of default/a"
    train(registry, "b", [0])
    backup = disk.Backup(registry, tmp_path / "backup")
    moments = ["all sent" if site.servers else "all written", *[None] * (STRESS > 1)]
    for moment in moments:
        backup.restore()
        with site.serving(), Child(site.client, frozen_trainer, moment) as child:
            assert child.hear() == "frozen"
            with repo_of(registry).database.write() as tx:
                tx.execute(tables.runs.update().values(process="", expires=0))
            assert registry.run("a").status == "lost"
            registry.remove_run("a")
            if freed:
                assert registry.gc(empty_trash=True).runs == 1
                train(registry, "a", [5])
            before = disk.picture(registry), registry.runs()
            child.thaw()
            errors = child.hear()
        assert len(errors) >= 2
        assert all(said in each for each in errors), errors
        assert (disk.picture(registry), registry.runs()) == before
        disk.assert_gc_leaves_no_debris(registry)
        disk.assert_all_whole(registry)
    tally(freezes=len(moments))


def frozen_annotation(registry, say):
    registry.runs()
    freeze_at(HALF_WRITTEN, say)
    registry.annotate("a", tags={"first": "1"})


@pytest.mark.parametrize("meanwhile", ["nothing", "a tag", "the run is freed"])
def test_a_record_that_is_overtaken_while_it_is_written_is_no_failure(registry, meanwhile):
    train(registry, "a", [0])
    with Child(registry, frozen_annotation) as child:
        child.hear()
        if meanwhile == "a tag":
            registry.annotate("a", tags={"second": "2"})
        elif meanwhile != "nothing":
            registry.remove_run("a")
        assert registry.gc(empty_trash=True).unknown == []
        child.thaw()
        child.wait()
    before = disk.picture(registry)
    disk.lose_catalog(registry)
    assert (registry.rebuild().problems, disk.picture(registry)) == ([], before)
    disk.assert_gc_leaves_no_debris(registry)


def frozen_folding(registry, say):
    registry.remove("a@0")
    tombstones.add = preceded(lambda moment: freeze_at(moment, say), HALF_WRITTEN, tombstones.add)
    registry.gc(empty_trash=True)


def test_a_list_of_tombstones_that_is_being_written_is_not_an_unknown_file(registry):
    train(registry, "a", range(2))
    with Child(registry, frozen_folding) as child:
        child.hear()
        assert registry.gc().unknown == []
        child.thaw()
        child.wait()
    disk.assert_gc_leaves_no_debris(registry)
