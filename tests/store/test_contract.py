"""What every store must do, on a folder and on a real S3 server."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import tensorkeep as tk
from tensorkeep.store.base import MissingFileError
from tensorkeep.store.s3 import PART
from tensorkeep.store.urls import open_store
from tests.services import free_ports, spoiling

MIB = 1 << 20


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path))


def read(store, name, offset, count):
    into = bytearray(count)
    with closing(store.open(name)) as file:
        file.read_into(offset, memoryview(into))
    return into


@pytest.mark.parametrize("data", [b"", b"one"])
def test_a_small_file_comes_back(store, data):
    store.put("marks/a/x.1.saved", b"earlier" if data else b"")
    store.put("marks/a/x.1.saved", data)
    assert (store.get("marks/a/x.1.saved"), store.size("marks/a/x.1.saved")) == (data, len(data))


def test_a_missing_file_is_told_apart_from_a_failure(store):
    assert store.size("packs/none") is None
    assert list(store.list("packs/")) == []
    with pytest.raises(MissingFileError, match="packs/none is missing"):
        store.get("packs/none")
    with pytest.raises(MissingFileError):
        read(store, "packs/none", 0, 1)


def test_deleting_twice_is_no_error(store):
    store.put("a/b", b"x")
    store.delete("a/b")
    store.delete("a/b")
    assert store.size("a/b") is None


@pytest.mark.parametrize("offset", [8, 10, 500])
def test_reading_past_the_end_says_that_the_file_is_cut_short(store, offset):
    store.put("short", b"0123456789")
    assert read(store, "short", 6, 4) == b"6789"
    with pytest.raises(tk.CorruptError, match="cut short"):
        read(store, "short", offset, 4)


def test_an_upload_of_several_parts_appears_at_once_and_reads_in_parallel(store):
    data = random.Random(0).randbytes(2 * PART + 3 * MIB)
    upload, reused = store.create("packs/0/big"), bytearray(MIB)
    for start in range(0, len(data), MIB):
        reused[:] = data[start : start + MIB]
        upload.write(memoryview(reused))
    assert store.size("packs/0/big") is None
    upload.finish()
    upload.abort()

    back = memoryview(bytearray(len(data)))
    with closing(store.open("packs/0/big")) as file, ThreadPoolExecutor(8) as pool:
        starts = range(0, len(data), 3 * MIB + 1)
        list(pool.map(lambda at: file.read_into(at, back[at : at + 3 * MIB + 1]), starts))
    assert back.tobytes() == data
    assert list(store.list("")) == [("packs/0/big", len(data))]


@pytest.mark.parametrize("size", [10, PART + MIB])
def test_an_aborted_upload_leaves_nothing(store, size):
    upload = store.create("packs/0/given-up")
    upload.write(bytes(size))
    upload.abort()
    assert list(store.list("")) == []


def test_an_upload_whose_process_is_killed_is_not_visible(store):
    script = f"""if True:
        import os
        from tensorkeep.store.urls import open_store
        upload = open_store({store.url!r}).create("packs/0/cut.pack")
        for _ in range(4):
            upload.write(bytes({PART}))
        os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert store.size("packs/0/cut.pack") is None
    assert [name for name, _ in store.list("") if not name.endswith(".partial")] == []


def test_a_listing_passes_the_end_of_a_page_and_stays_in_its_folder(store):
    names = {f"marks/{number % 3}/{number}" for number in range(1005)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.put(name, b""), names))
    store.put("marks-not/1", b"12")
    assert sorted(store.list("marks/")) == sorted((name, 0) for name in names)
    assert list(store.list("marks-not/")) == [("marks-not/1", 2)]


def test_s3_prefixes_do_not_see_each_other(s3_url):
    one, other = open_store(f"{s3_url}/équipe 1"), open_store(f"{s3_url}/équipe 10")
    one.put("a", b"1")
    other.put("b", b"22")
    assert (list(one.list("")), list(other.list(""))) == ([("a", 1)], [("b", 2)])


def test_a_missing_bucket_is_not_taken_for_a_missing_file(s3_url):
    with pytest.raises(tk.UnavailableError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket/prefix").get("tensorkeep.json")


def test_wrong_credentials_are_named_but_not_shown(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    with pytest.raises(tk.UnavailableError, match="SignatureDoesNotMatch") as raised:
        open_store(s3_url).put("a", b"1")
    assert "the-wrong-secret" not in str(raised.value)
    assert os.environ["AWS_ACCESS_KEY_ID"] not in str(raised.value)


def test_an_endpoint_that_never_answered_is_given_up_on(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(tk.UnavailableError, match=r"after 4 retries.*AWS_ENDPOINT_URL"):
        open_store(s3_url).get("a")


def test_a_store_url_with_credentials_is_refused_without_showing_them(s3_url):
    with pytest.raises(tk.InvalidInputError, match="names no bucket") as raised:
        open_store("s3://key:hunter2@bucket/prefix")
    assert "hunter2" not in str(raised.value)


def test_broken_connections_to_s3_are_ridden_out(s3, s3_url, monkeypatch):
    replies, data = itertools.count(1), random.Random(0).randbytes(PART + MIB)

    def lose_every_second(data):
        return None if data.startswith(b"HTTP/1.1 2") and next(replies) % 2 else data

    with spoiling(int(s3.endpoint.rpartition(":")[2]), lose_every_second) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        store = open_store(s3_url)
        store.put("small", b"1")
        upload = store.create("big")
        upload.write(data)
        upload.finish()
        assert read(store, "big", PART - 5, 10) == data[PART - 5 : PART + 5]
        store.delete("small")
        assert list(store.list("")) == [("big", len(data))]
    assert next(replies) > 16


def test_a_forked_child_is_refused_s3_rather_than_left_to_hang(s3_url):
    store = open_store(s3_url)
    store.put("a", b"1")
    if not (child := os.fork()):
        try:
            store.get("a")
        except tk.ConflictError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert store.get("a") == b"1"
