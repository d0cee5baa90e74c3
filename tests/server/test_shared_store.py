"""A client that has the server's store at the same path writes and reads packs there."""

import errno
import shutil
from dataclasses import replace

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.store import folder
from tests.server.serving import Server
from tests.states import assert_same, flip_a_bit, fresh, packs, saved
from tests.support import repo_of


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.delenv("TENSORKEEP_SHARED_STORE")
    return server.client(scope="train")


def through_the_server(server, client, project):
    """Whether the bytes of a save, and those of its load, went that way."""
    before, state = (server.received("/v1/packs"), server.sent("/v1/blocks")), {"w": fresh()}
    checkpoint = saved(client, state, f"{project}/r")
    assert_same(client.load(checkpoint), state)
    assert_same(server.registry.load(checkpoint), state)
    return server.received("/v1/packs") > before[0], server.sent("/v1/blocks") > before[1]


def mounted(client, path):
    """As if this machine had `path` where the server has its store."""
    shared = backend_of(client).bytes._shared
    shared._about = replace(shared._about, folder=str(path))


def test_the_bytes_pass_the_server_by(server, client, project, caplog):
    assert through_the_server(server, client, project) == (False, False)
    assert caplog.messages == []


def test_the_variable_forbids_it(server, client, project, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_SHARED_STORE", "off")
    assert through_the_server(server, client, project) == (True, True)
    monkeypatch.setenv("TENSORKEEP_SHARED_STORE", "of")
    with pytest.raises(tk.InvalidInputError, match="set it to off"):
        client.load(f"{project}/r")


def test_another_registry_at_that_path_is_left_alone(server, client, project, registry, caplog):
    saved(registry, {"w": fresh()})
    before = packs(registry)
    mounted(client, repo_of(registry).store.url)
    assert through_the_server(server, client, project) == (True, True)
    assert (packs(registry), caplog.messages) == (before, [])


def test_a_copy_of_the_store_is_not_taken_for_it(server, client, project, tmp_path, caplog):
    (tmp_path / "copy").mkdir()
    shutil.copy(f"{repo_of(server.registry).store.url}/tensorkeep.json", tmp_path / "copy")
    mounted(client, tmp_path / "copy")
    for _ in range(2):
        assert through_the_server(server, client, project) == (True, True)
    (warning,) = caplog.messages
    assert "the server cannot use what is written there" in warning
    assert list(tmp_path.glob("copy/**/*.pack")) == []


def test_a_store_that_cannot_be_written_is_still_read(server, client, project, monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(folder, "make_directory", refuse)
    assert through_the_server(server, client, project) == (True, False)
    assert "Read-only file system" in caplog.text


def test_deltas_are_decoded_and_damage_is_reported(registry, tmp_path, monkeypatch):
    monkeypatch.delenv("TENSORKEEP_SHARED_STORE")
    states = [{"w": torch.linspace(1, 2, 10_000) + step * 1e-6} for step in range(2)]
    for step, state in enumerate(states):
        saved(registry, state, step=step)
    assert registry.compact().tensors == 1
    with Server(registry, tmp_path) as server:
        assert_same([server.client().load(f"run@{step}") for step in range(2)], states)
        assert server.sent("/v1/blocks") == 0
        for pack in packs(registry):
            flip_a_bit(pack)
        with pytest.raises(tk.CorruptError, match="is damaged"):
            server.client().load("run")
