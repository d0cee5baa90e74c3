"""Downloads as differences from what the cache has, by the bytes that a real server sends."""

import os
import time
from pathlib import Path

import pytest

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http.deltas import HEAD
from tensorkeep.store.packs import BLOCK
from tests.server.serving import Server, bearer
from tests.services import spoiling
from tests.states import assert_same, drifting, packs, saved

SIZE = sum(tensor.nbytes for tensor in drifting(0).values())


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_DELTAS", "on")


@pytest.fixture
def run(direct, project):
    for step in (1, 2):
        saved(direct, drifting(step), f"{project}/r", step)
    return f"{project}/r"


def moved(server, run, step, port=None):
    """The fraction of its bytes that a new client fetches to load the checkpoint."""

    def sent():
        return sum(server.sent(f"/v1/{route}") for route in ("bases", "blocks", "deltas"))

    before = sent()
    client = tk.Registry(f"http://127.0.0.1:{port or server.port}", token=server.secret)
    assert_same(client.load(f"{run}@{step}"), drifting(step))
    return (sent() - before) / SIZE


def cached():
    """The cache's files, the largest first."""
    files = Path(os.environ["TENSORKEEP_CACHE"], "blocks").iterdir()
    return sorted(files, key=lambda path: -path.stat().st_size)


def test_a_slow_link_gets_deltas_with_no_setting(server, direct, run, monkeypatch):
    monkeypatch.delenv("TENSORKEEP_DELTAS")
    saved(direct, drifting(3), run, 3)
    with spoiling(server.port, lambda data: time.sleep(len(data) / 50e6) or data) as port:
        first, *later, again = (moved(server, run, step, port) for step in (1, 2, 3, 3))
    assert (first >= 1, max(later) < 0.2, again) == (True, True, 0)


def test_deltas_can_be_turned_off(server, run, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_DELTAS", "off")
    assert min(moved(server, run, 1), moved(server, run, 2)) >= 1


def test_a_later_checkpoint_is_a_base_too(server, run):
    assert moved(server, run, 2) >= 1
    assert moved(server, run, 1) < 0.2


def test_the_checkpoint_that_a_save_has_just_pruned_is_still_a_base(server, direct, project):
    with direct.start_run(f"{project}/r", keep=tk.Keep(last=1)) as run:
        run.save(drifting(1), step=1).result()
        moved(server, f"{project}/r", 1)
        run.save(drifting(2), step=2)
    assert [each.step for each in direct.checkpoints(f"{project}/r")] == [2]
    assert moved(server, f"{project}/r", 2) < 0.2


@pytest.mark.parametrize("spoil", [lambda path: os.truncate(path, 50), os.unlink])
def test_only_the_block_whose_base_is_damaged_or_evicted_comes_whole(server, run, spoil):
    moved(server, run, 1)
    spoil(cached()[0])
    assert BLOCK / SIZE < moved(server, run, 2) < BLOCK / SIZE + 0.2
    assert moved(server, run, 2) == 0


def test_a_cache_too_small_for_two_checkpoints_still_loads_right(server, run, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_CACHE_GB", f"{1.2 * SIZE / 1e9:f}")
    moved(server, run, 1)
    assert moved(server, run, 2) < 1
    assert sum(path.stat().st_size for path in cached()) <= 1.2 * SIZE


def test_a_base_that_was_removed_is_not_used(server, direct, run):
    moved(server, run, 1)
    direct.remove(f"{run}@1")
    assert 1 <= moved(server, run, 2) < 1.01


def test_a_base_that_the_server_cannot_read_harms_no_load(registry, tmp_path):
    saved(registry, drifting(1), step=1)
    of_the_base = packs(registry)
    saved(registry, drifting(2), step=2)
    with Server(registry, tmp_path) as server:
        moved(server, "run", 1)
        for pack in of_the_base:
            os.truncate(pack, 100)
        assert 1 <= moved(server, "run", 2) < 1.2


def flipped(data):
    return data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]


@pytest.mark.parametrize("spoil", [flipped, lambda data: None], ids=["a flipped bit", "a hang-up"])
def test_a_delta_that_is_spoiled_on_the_way_is_fetched_again(server, run, spoil):
    left = []
    with spoiling(server.port, lambda d: left.pop()(d) if left and len(d) > 9999 else d) as port:
        moved(server, run, 1, port)
        left.append(spoil)
        moved(server, run, 2, port)
        assert (left, moved(server, run, 2, port)) == ([], 0)


def test_another_projects_blob_is_as_unknown_as_one_that_does_not_exist(
    server, direct, project, run
):
    ours, base = direct.get(f"{run}@2"), direct.get(f"{run}@1")
    theirs = saved(direct, drifting(7), f"{project}-secret/r", 1)
    blob, own, foreign = (
        max(backend_of(direct).bytes.manifest(each).blobs, key=lambda b: b.size).id
        for each in (ours, base, theirs)
    )
    token = bearer(server.token(project=project))

    def block(of, against):
        body = {"ref": ours.ref, "blocks": [[of, 0, against, 2]]}
        return server.http.post("/v1/deltas", json=body, headers=token)

    def bases(held):
        query = {"ref": ours.ref, "held": held}
        return server.http.get("/v1/bases", params=query, headers=token).json()

    assert len(block(blob, own).content) < BLOCK / 5
    assert block(blob, foreign).content == block(blob, "0" * 64).content
    assert HEAD.unpack_from(block(blob, foreign).content)[:2] == (0, BLOCK)
    assert block(foreign, own).json() == block("0" * 64, own).json()
    assert bases(base.id)[blob] == {"width": 2, "blobs": [own]}
    assert bases(theirs.id) == bases("0" * 20) == {}


def test_a_request_for_too_much_is_refused(server, direct, run):
    blobs = backend_of(direct).bytes.manifest(direct.get(run)).blobs
    asked = [max(blobs, key=lambda blob: blob.size).id, 0, None, 2]
    replies = [
        server.http.post("/v1/deltas", json={"ref": run, "blocks": [asked] * 17}),
        server.http.post("/v1/deltas", json={"ref": run, "blocks": [[*asked[:3], 3]]}),
        server.http.get("/v1/bases", params={"ref": run, "held": "a," * 64}),
    ]
    assert [reply.status_code for reply in replies] == [400] * 3
