"""A full disk and a read-only one, on a real file system."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

import tensorkeep as tk
from tests.faults import disk
from tests.faults.processes import STRESS, Child
from tests.faults.sites import Site
from tests.faults.states import state, steps, train
from tests.support import missing

PAGE = 4096


@pytest.fixture
def volume(tmp_path):
    folder = tmp_path / "volume"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        missing("this user may not mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def registry(volume):
    return tk.Registry(volume / "registry", mlflow=False)


@contextmanager
def filled(volume, free):
    room = os.statvfs(volume)
    (volume / "ballast").write_bytes(bytes(room.f_bavail * room.f_frsize - free))
    try:
        yield
    finally:
        (volume / "ballast").unlink()


def rooms():
    """From no room at all upwards, so that each write in turn is the one that fails."""
    return range(0, 200 * PAGE, PAGE if STRESS > 1 else 5 * PAGE)


@pytest.mark.parametrize("way", ["sqlite", "server", "shared"])
def test_a_save_on_a_full_disk_names_the_path_and_loses_nothing(registry, volume, way, tally):
    saved = train(registry, "a", range(2), keep=tk.Keep(last=2))
    before, failures = disk.files(registry, "packs"), 0
    with (
        Site(way, registry).connected() as site,
        site.serving(),
        site.client.start_run("a", resume=True) as run,
    ):
        for free in rooms():
            with filled(volume, free):
                try:
                    run.save(state(2), step=2, background=False)
                    break
                except tk.UnavailableError as error:
                    assert str(volume) in str(error)
                failures += 1
                # A server deletes a job's files only once the catalog has room to close the job.
                assert site.servers or disk.files(registry, "packs") == before
                assert (disk.assert_all_whole(registry), registry.trash()) == (saved, [])
    assert failures >= 5
    assert steps(registry, "a")[-2:] == [1, 2]
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)
    tally(failed_saves=failures)


def test_maintenance_on_a_full_disk_loses_nothing(registry, volume, tally, monkeypatch):
    train(registry, "a", range(3))
    registry.remove("a@0")
    failures = 0
    for free in rooms():
        with filled(volume, free):
            with suppress(tk.UnavailableError):
                registry.gc(empty_trash=True)
                registry.compact()
                break
            failures += 1
            assert [each.step for each in disk.assert_all_whole(registry)] == [1, 2]
    assert failures >= 2
    # A job that could not be closed for lack of room has to expire.
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
    disk.assert_gc_leaves_no_debris(registry)
    disk.assert_all_whole(registry)
    tally(failed_attempts=failures)


def dies_as_the_disk_fills(registry, say):
    with registry.start_run("b") as run:
        os.unlink = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        run.save(state(1, size=4 << 20), step=1)


def test_gc_frees_a_disk_that_a_killed_save_has_filled(registry, volume):
    train(registry, "a", [0])
    with Child(registry, dies_as_the_disk_fills) as child:
        assert child.wait()
    with filled(volume, 0):
        assert registry.gc().bytes_freed > 1 << 20
    disk.assert_gc_leaves_no_debris(registry)


def test_a_read_only_registry_is_read_and_verified_and_refuses_a_save(registry, volume):
    saved = train(registry, "a", [0], keep=tk.Keep(last=1))
    with registry.start_run("a", resume=True) as run:
        subprocess.run(["mount", "-o", "remount,ro", volume], check=True)
        with pytest.raises(tk.UnavailableError, match=str(volume)):
            run.save(state(1), step=1, background=False)
        reader = disk.reopened(registry)
        assert disk.assert_all_whole(reader) == saved
        assert reader.verify().ok
        subprocess.run(["mount", "-o", "remount,rw", volume], check=True)
        run.save(state(1), step=1)
    assert [each.step for each in disk.assert_all_whole(registry)] == [1]
