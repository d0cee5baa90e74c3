"""Processes that are frozen past the expiry of what they hold, and then go on."""

import itertools
import logging.handlers
import os
import threading
import time

import pytest

import tensorkeep as tk
from tensorkeep.backend.http import uploads
from tensorkeep.backend.http.bytes import HttpBytes
from tensorkeep.catalog import holds
from tensorkeep.repository import commits
from tensorkeep.repository.job import Job
from tensorkeep.settings import is_server
from tests.faults import disk
from tests.faults.processes import STRESS, Child, before_each_step, freeze, preceded
from tests.faults.sites import DIRECT, SERVED, at
from tests.faults.states import decided, state, steps, train
from tests.support import eventually, repo_of


def briefly():
    """From here on, this process's holds expire soon. Its connections keep their timeout."""
    os.environ["TENSORKEEP_LEASE_SECONDS"] = "0.2"


MOMENTS = {
    "a file half written": (os, "replace"),
    "nothing pinned yet": (commits.JobOutlet, "pin"),
    "all written": (Job, "commit_after"),
    "a shared pack begun": (uploads, "fill"),
    "no pin sent yet": (uploads._RemoteJob, "pin"),
    "all sent": (HttpBytes, "commit"),
}


def moments(site):
    """Those of the MOMENTS that a save has there."""
    if site.servers:
        own_files = ["a file half written", "a shared pack begun"] if site.name == "shared" else []
        return [*own_files, "no pin sent yet", "all sent"]
    own_files = [] if site.name == "s3" else ["a file half written"]
    return [*own_files, "nothing pinned yet", "all written"]


def freeze_at(moment, say):
    """One of the MOMENTS, or the number of a step other than a commit."""
    counter, lock = itertools.count(), threading.Lock()

    def action(kind):
        with lock:
            if kind != "commit" and next(counter) == (0 if moment in MOMENTS else moment):
                freeze(say)
                os.environ.pop("TENSORKEEP_LEASE_SECONDS", None)

    if moment in MOMENTS:
        setattr(*MOMENTS[moment], preceded(action, moment, getattr(*MOMENTS[moment])))
    else:
        before_each_step(action)


def outlast(registry, kind):
    eventually(lambda: not repo_of(registry).query(lambda tx: holds.live(tx, kind)))


def frozen_save(registry, say, moment):
    logging.getLogger("tensorkeep").addHandler(logged := logging.handlers.BufferingHandler(100))
    with registry.start_run("b") as run:
        if not is_server(registry.url):
            briefly()
        freeze_at(moment, say)
        checkpoint = run.save(state(1), step=1).result()
        say("saved")
    assert not any("TENSORKEEP_SHARED_STORE" in each.getMessage() for each in logged.buffer)
    say(checkpoint)


@at(DIRECT + SERVED, ["sqlite", "postgres", "shared"])
def test_a_frozen_writer_whose_files_and_shared_tensors_were_freed_saves_again(
    site, tmp_path, tally
):
    registry = site.registry
    train(registry, "a", [0])
    backup, freezes, expired = disk.Backup(registry, tmp_path / "backup"), 0, 0
    for moment in itertools.chain(moments(site), itertools.count() if STRESS > 1 else ()):
        backup.restore()
        with site.serving(), Child(site.client, frozen_save, moment) as child:
            if child.hear() != "frozen":
                break
            freezes += 1
            # A server keeps time for its clients, and renews an upload for as long as that lasts.
            site.expire_holds() if site.servers else outlast(registry, "job")
            registry.remove("a@0")
            expired += registry.gc(empty_trash=True).dead_jobs
            child.thaw()
            child.wait()
        disk.assert_gc_leaves_no_debris(registry)
        assert disk.assert_all_whole(registry) == child.heard[-1:]
    assert expired >= len(moments(site))
    tally(freezes=freezes, jobs_closed=expired)


def frozen_compaction(registry, say):
    registry.runs()
    briefly()
    freeze_at("a file half written", say)
    with pytest.raises(tk.UnavailableError, match="given up as dead"):
        registry.compact()


def test_a_frozen_compaction_commits_nothing(any_registry):
    registry = any_registry
    train(registry, "a", range(2))
    with Child(registry, frozen_compaction) as child:
        child.hear()
        outlast(registry, "job")
        registry.remove("a@1")
        assert registry.gc(empty_trash=True).dead_jobs == 1
        child.thaw()
        child.wait()
    disk.assert_gc_leaves_no_debris(registry)
    assert [each.step for each in disk.assert_all_whole(registry)] == [0]


def frozen_lease(registry, say):
    briefly()
    with registry.lease("a@0"):
        freeze(say)
        time.sleep(600)


def test_a_frozen_holders_lease_expires_by_the_clock(registry):
    train(registry, "a", range(2))
    with Child(registry, frozen_lease) as child:
        child.hear()
        outlast(registry, "lease")
        assert decided(registry.prune("a", keep=tk.Keep(last=1)).removed) == [0]


def frozen_in_the_gate(registry, say):
    os.environ["TENSORKEEP_LEASE_SECONDS"] = "1"
    counter = itertools.count()
    before_each_step(lambda kind: kind == "commit" and next(counter) == 0 and freeze(say))
    registry.pin("a@0")


def test_a_client_frozen_in_postgresqls_gate_blocks_nobody_for_long(postgres_url, tmp_path):
    registry = tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)
    train(registry, "a", [0])
    with Child(registry, frozen_in_the_gate) as child:
        child.hear()
        train(registry, "a", [1])
        assert not registry.get("a@0").pinned
        child.thaw()
        child.wait()
    assert (registry.get("a@0").pinned, steps(registry, "a")) == (True, [0, 1])
