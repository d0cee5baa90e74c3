"""GET /v1/weights, as clients other than ours see it."""

import shutil
import subprocess
from concurrent.futures import wait

import psutil
import pytest
import torch
from safetensors.torch import load, load_file

import tensorkeep as tk
from tensorkeep.catalog import holds
from tests.server.serving import Server
from tests.states import assert_same, flip_a_bit, packs, saved
from tests.support import eventually, missing, repo_of

WEIGHTS = {"net.fc.weight": torch.arange(6000.0).view(60, 100), "net.n": torch.tensor(7)}


@pytest.fixture
def run(direct, project):
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in WEIGHTS.items()}
    saved(direct, {"model": wrapped, "ema": {"w": torch.ones(3)}}, f"{project}/r", step=1)
    return f"{project}/r"


@pytest.fixture
def get(server, run):
    def request(method="GET", headers=None, **query):
        query = {"ref": run} | query
        return server.http.request(method, "/v1/weights", params=query, headers=headers)

    return request


def curl(server, ref, path, *options):
    if not shutil.which("curl"):
        missing("curl is not installed")
    command = ["curl", "--silent", "--fail", "--noproxy", "*", "--output", path, *options]
    command += ["--header", f"Authorization: Bearer {server.secret}"]
    return subprocess.run([*command, f"{server.url}/v1/weights?ref={ref}"]).returncode


def same(found, expected):
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def test_curl_gets_normalized_weights_and_can_resume(server, run, tmp_path):
    path = tmp_path / "model.safetensors"
    assert curl(server, run, path, "--range", "0-9999") == 0
    assert path.stat().st_size == 10_000
    assert curl(server, run, path, "--continue-at", "-") == 0
    same(load_file(path), WEIGHTS)


def test_key_and_strip_choose_the_file_and_its_etag(get):
    replies = get(), get(key="ema"), get(strip="net.")
    assert [sorted(load(r.content)) for r in replies[1:]] == [["w"], ["fc.weight", "n"]]
    assert len({r.headers["ETag"] for r in replies}) == 3


@pytest.mark.parametrize(
    ("asked", "part"),
    [
        ("0-0", slice(0, 1)),
        ("5-4000", slice(5, 4001)),
        ("9001-", slice(9001, None)),
        ("-13", slice(-13, None)),
        ("-999999", slice(0, None)),
        ("100-999999", slice(100, None)),
    ],
)
def test_a_range_is_that_part_of_the_file(get, asked, part):
    whole, reply = get().content, get(headers={"Range": f"bytes={asked}"})
    start, stop, _ = part.indices(len(whole))
    assert (reply.status_code, reply.content) == (206, whole[part])
    assert reply.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{len(whole)}"


def test_other_ranges_get_the_whole_file_or_416(get):
    size = len(get().content)
    for asked in ("bytes=0-1,5-6", "bytes=9-3", "bytes=-", "lines=1-2"):
        reply = get(headers={"Range": asked})
        assert (reply.status_code, len(reply.content)) == (200, size)
    for asked in (f"bytes={size}-", "bytes=-0"):
        reply = get(headers={"Range": asked})
        assert (reply.status_code, reply.headers["Content-Range"]) == (416, f"bytes */{size}")


def test_the_etag_follows_the_checkpoint(server, direct, run, get):
    first, head = get(), get("HEAD")
    tag = first.headers["ETag"]
    assert (head.headers["ETag"], int(head.headers["Content-Length"])) == (tag, len(first.content))
    assert get(headers={"If-None-Match": f'"other", W/{tag}'}).status_code == 304
    assert get(headers={"If-Range": tag, "Range": "bytes=8-"}).status_code == 206

    saved(direct, {"w": torch.zeros(1)}, run, step=2)
    assert get(headers={"If-None-Match": tag}).status_code == 200
    assert get(headers={"If-Range": tag, "Range": "bytes=8-"}).status_code == 200
    assert get(headers={"If-Match": tag}).status_code == 412
    assert (
        server.http.get(first.url.join(first.headers["Content-Location"])).content == first.content
    )


def test_damage_at_the_start_is_an_error_status(server, direct, project):
    before = set(packs(direct))
    saved(direct, {"w": torch.full([9000], 0.123)}, f"{project}/r")
    flip_a_bit(*set(packs(direct)) - before)
    reply = server.http.get("/v1/weights", params={"ref": f"{project}/r"})
    assert (reply.status_code, reply.json()["error"]) == (500, "CorruptError")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A server of its own with one 320 MiB model, whose tensors but the last share one blob."""
    folder = tmp_path_factory.mktemp("large")
    registry = tk.Registry(folder / "registry", mlflow=False)
    layer = torch.arange(4 << 20, dtype=torch.float32)
    state = {f"layer{number}": layer for number in range(19)} | {"last": -layer}
    saved(registry, state, "large", background=False)
    with Server(registry, folder) as running:
        yield running


def test_the_servers_memory_does_not_grow_with_the_model(large):
    memory = psutil.Process(large.process.pid).memory_info
    large.http.head("/v1/weights?ref=large")
    before, sizes, received = memory().rss, [], 0
    with large.http.stream("GET", "/v1/weights?ref=large") as reply:
        for chunk in reply.iter_bytes(8 << 20):
            received += len(chunk)
            sizes.append(memory().rss)
    assert received > 320 << 20
    assert max(sizes) - before < 128 << 20


def test_nor_does_it_grow_with_what_is_saved(large):
    memory, peak = psutil.Process(large.process.pid).memory_info, 0
    with large.client(scope="train").start_run("uploaded") as run:
        before, save = memory().rss, run.save({"w": torch.arange(40 << 20)}, step=0)
        while not wait([save], 0.005).done:
            peak = max(peak, memory().rss)
    assert large.received("/v1/packs") > 320 << 20
    assert before <= peak < before + (64 << 20)


def test_the_server_does_not_load_torch(large):
    large.http.get("/v1/weights?ref=large", headers={"Range": "bytes=-10"})
    if not psutil.LINUX:
        pytest.skip("only Linux lists a process's libraries")
    assert not any("torch" in each.path for each in psutil.Process(large.process.pid).memory_maps())


def test_a_download_holds_a_lease_until_its_client_hangs_up(large):
    def leases():
        return repo_of(large.registry).query(lambda tx: holds.find(tx, "lease"))

    eventually(lambda: not leases())
    with large.http.stream("GET", "/v1/weights?ref=large"):
        assert [each.subject for each in leases()] == [large.registry.get("large").id]
    eventually(lambda: not leases(), 20)


def test_damage_in_mid_stream_fails_curl(large, tmp_path):
    wanted = (-torch.arange(1, 9, dtype=torch.float32)).numpy().tobytes()
    (pack,) = [path for path in packs(large.registry) if wanted in path.read_bytes()]
    offset = pack.read_bytes().index(wanted)
    flip_a_bit(pack, offset)
    try:
        assert curl(large, "large", "/dev/null") == 18  # curl's code for a partial file
    finally:
        flip_a_bit(pack, offset)
    log = large.log.read_text()
    assert "default/large@0 is damaged" in log
    assert "Traceback" not in log
