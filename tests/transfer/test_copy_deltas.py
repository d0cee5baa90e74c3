"""Copies as differences from what the target has, by the bytes that cross a real server."""

import os
import struct

import pytest
from blake3 import blake3

import tensorkeep as tk
from tensorkeep.store import delta
from tests.server.serving import Server, bearer
from tests.states import assert_same, bits, drifting, packs, saved

SIZE = sum(tensor.nbytes for tensor in drifting(0).values())


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_DELTAS", "on")


def uploaded(source, server, name, step):
    """The fraction of a checkpoint's bytes that reach the server when it is copied."""
    before, project = server.received("/v1/packs"), name.partition("/")[0]
    source.copy(f"{name}@{step}", server.client(scope="train", project=project))
    assert_same(server.registry.load(f"{name}@{step}"), drifting(step))
    return (server.received("/v1/packs") - before) / SIZE


@pytest.fixture
def name(registry, project):
    for step in (1, 2, 3):
        saved(registry, drifting(step), f"{project}/r", step)
    return f"{project}/r"


def test_a_copy_to_a_server_sends_differences_with_no_setting(
    registry, server, name, monkeypatch, tmp_path
):
    monkeypatch.delenv("TENSORKEEP_DELTAS")
    assert uploaded(registry, server, name, 1) >= 1
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path / "has-not-timed-the-link"))
    assert uploaded(registry, server, name, 2) < 0.2
    monkeypatch.setenv("TENSORKEEP_DELTAS", "off")
    assert uploaded(registry, server, name, 3) >= 1


def test_the_checkpoints_of_one_copy_are_bases_for_the_next(registry, server, name, project):
    before = server.received("/v1/packs")
    registry.copy(name, server.client(scope="train", project=project))
    assert SIZE < server.received("/v1/packs") - before < 1.4 * SIZE


def test_a_copy_from_a_server_fetches_differences(server, other, project):
    for step in (1, 2, 3):
        saved(server.registry, drifting(step), f"{project}/r", step)
    before = server.sent("/v1/blocks") + server.sent("/v1/deltas")
    server.client().copy(f"{project}/r", other)
    assert SIZE < server.sent("/v1/blocks") + server.sent("/v1/deltas") - before < 1.4 * SIZE
    assert_same(other.load(f"{project}/r"), drifting(3))


def test_the_checkpoint_that_a_save_has_just_pruned_is_still_a_base(registry, server, project):
    with registry.start_run(name := f"{project}/r", keep=tk.Keep(last=1)) as run:
        run.save(drifting(1), step=1).result()
        uploaded(registry, server, name, 1)
        run.save(drifting(2), step=2)
    assert uploaded(registry, server, name, 2) < 0.2


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_base_that_is_damaged_harms_no_copy(registry, other, tmp_path, side):
    saved(registry, drifting(1), "p/r", 1)
    with Server(other, tmp_path) as server:
        uploaded(registry, server, "p/r", 1)
        for pack in packs(registry if side == "source" else other):
            os.truncate(pack, 100)
        saved(registry, drifting(2), "p/r", 2)
        assert uploaded(registry, server, "p/r", 2) >= 1


def test_a_delta_is_hashed_and_its_base_must_be_the_projects(server, project):
    saved(server.registry, drifting(1), f"{project}/r")
    old, data = (memoryview(bits(drifting(step)["middle"])) for step in (1, 2))
    base, blob = blake3(old).digest(), blake3(data).digest()
    codec, coded = delta.encode(data, old, 4)

    def sent(name, within, coded=coded):
        head = struct.pack("<32sQ32sBI", name, len(data) | 1 << 63, base, codec, len(coded))
        headers = bearer(server.token("train", within))
        where = {"project": within}
        return server.http.post("/v1/packs", params=where, content=head + coded, headers=headers)

    assert sent(blob, project).status_code == 200
    assert "do not have that hash" in sent(base, project).text
    assert "a base is unknown" in sent(blob, "another").text
    assert sent(blob, project, bytes(len(coded))).status_code == 409
