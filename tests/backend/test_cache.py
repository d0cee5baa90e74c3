"""The local cache of remote blocks."""

import os
import subprocess
import sys

import pytest

import tensorkeep as tk
from tensorkeep.settings import cache_folder
from tensorkeep.store.cache import Cache
from tensorkeep.store.cached_files import cached_file
from tensorkeep.store.packs import BLOCK, Wanted
from tests.states import flip_a_bit

SIZE = 100_000


def content(blob, start, size):
    return (f"{blob}:{start};".encode() * size)[:size]


def read(blob, size=SIZE, start=0, origin="here"):
    """The starts of the blocks that had to be fetched."""
    cache, into = Cache(origin), bytearray(size)
    missing = cache.fill([Wanted(blob, start, memoryview(into))])
    for block in missing:
        block.into[:] = content(block.blob, block.start, len(block.into))
    cache.keep(missing)
    blocks = range(0, size, BLOCK)
    assert into == b"".join(content(blob, start + at, min(BLOCK, size - at)) for at in blocks)
    return [block.start for block in missing]


def files():
    return [path for path in cache_folder().glob("blocks/*") if path.name != "size"]


def test_only_the_blocks_that_are_absent_are_fetched():
    assert read("a", BLOCK, start=BLOCK) == [BLOCK]
    assert read("a", 2 * BLOCK + 5) == [0, 2 * BLOCK]
    assert read("a", 2 * BLOCK + 5) == []


def test_one_origin_does_not_serve_another():
    assert (read("a"), read("a", origin="there")) == ([0], [0])


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 50), os.unlink])
def test_a_spoiled_file_is_fetched_again_and_mended(spoil):
    read("a")
    spoil(*files())
    assert (read("a"), read("a")) == ([0], [])


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0.00035")
    for blob in "abc":
        read(blob)
    for path in files():
        os.utime(path, (1, {b"a": 1, b"b": 2, b"c": 3}[path.read_bytes()[:1]]))
    read("a")
    read("d")
    assert [read(blob) for blob in "acdb"] == [[], [], [], [0]]


def copy(key):
    return cached_file(key, "file", SIZE, [memoryview(bytes(SIZE))])


def test_blocks_and_whole_files_share_one_bound_and_one_order(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0.00035")
    a, b, _ = copy("a"), copy("b"), read("c")
    for used, path in enumerate([a.parent, b.parent, *files()]):
        os.utime(path, (used, used))
    written = a.stat().st_mtime_ns
    assert copy("a").stat().st_mtime_ns == written
    read("d")
    assert (a.exists(), b.parent.exists(), len(files())) == (True, False, 2)
    copy("e")
    assert (a.exists(), read("d"), len(files())) == (True, [], 1)


@pytest.mark.parametrize("tally", [8, 16])
def test_files_that_the_first_release_left_count_too(monkeypatch, tally):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0.00035")
    read("a")
    os.truncate(cache_folder() / "blocks/size", tally)
    (old := cache_folder() / "samples/0123").mkdir(parents=True)
    (old / "samples.h5").write_bytes(bytes(2 * SIZE))
    os.utime(old, (1, 1))
    read("b")
    assert (old.exists(), len(files())) == (False, 2)


def test_a_file_on_its_way_is_left_alone_unless_it_was_abandoned(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0")
    (left := cache_folder() / "arriving/left").parent.mkdir()
    left.touch()
    os.utime(left, (1, 1))

    def slowly():
        yield memoryview(b"a")
        copy("other")
        yield memoryview(b"b")

    assert cached_file("key", "file", 2, slowly()).read_bytes() == b"ab"
    assert [path.parent.name for path in cache_folder().glob("[as]*/**/*file")] == ["key"]
    assert not left.exists()


@pytest.mark.parametrize("gigabytes", ["0", "0.00001"])
def test_what_cannot_fit_is_read_but_not_kept(monkeypatch, gigabytes):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", gigabytes)
    assert (read("a"), read("a"), files()) == ([0], [0], [])


def test_a_size_that_is_no_number_is_explained(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "lots")
    with pytest.raises(tk.InvalidInputError, match="set a number such as 50"):
        read("a")


def test_a_cache_that_cannot_be_written_costs_only_a_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "file"))
    assert read("a") == [0]
    assert "Cannot write the cache" in caplog.text


def test_processes_that_evict_each_others_blocks_all_read_right_within_the_bound(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", "0.001")
    script = f"""if True:
        import random, sys
        from tensorkeep.store.cache import Cache
        from tensorkeep.store.cached_files import cached_file
        from tensorkeep.store.packs import Wanted

        cache = Cache("here")
        for blob in map(str, random.Random(sys.argv[1]).choices(range(10, 30), k=500)):
            into = bytearray({SIZE})
            if missing := cache.fill([Wanted(blob, 0, memoryview(into))]):
                into[:] = blob.encode() * {SIZE // 2}
                cache.keep(missing)
            assert into == blob.encode() * {SIZE // 2}
            if blob < "12":
                cached_file(blob, "file", {SIZE}, [memoryview(into)])"""
    command = [sys.executable, "-c", script]
    readers = [subprocess.Popen([*command, seed], stderr=subprocess.PIPE) for seed in "1234"]
    assert [(each.communicate()[1], each.returncode) for each in readers] == [(b"", 0)] * 4
    held = [*files(), *cache_folder().glob("samples/*/*")]
    assert 0 < sum(path.stat().st_size for path in held) <= 1_000_000
