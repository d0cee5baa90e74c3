"""The client's cache, and what it does when the network or the server fails."""

import logging
import os
import socket
import threading
from contextlib import contextmanager

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.backend.http import wire
from tensorkeep.store.layout import new_id
from tests.server.serving import Server
from tests.services import free_ports, spoiling
from tests.states import assert_same, saved

HEAD, BODY, SEAL = 100_000 * 4, 1_500_000 * 4, 8


def model(head):
    return {"body": torch.arange(BODY / 4), "head": torch.full([HEAD // 4], float(head))}


@pytest.fixture
def run(direct, project):
    saved(direct, model(1), f"{project}/r", step=1)
    return f"{project}/r"


def test_a_second_load_moves_nothing_and_a_fine_tune_only_what_changed(server, direct, run):
    def moved(step):
        before = server.sent("/v1/blocks")
        assert_same(server.client().load(f"{run}@{step}"), model(step))
        return server.sent("/v1/blocks") - before

    saved(direct, model(2), run, step=2)
    assert [moved(1), moved(1), moved(2)] == [BODY + HEAD + 3 * SEAL, 0, HEAD + SEAL]


def test_another_projects_token_gets_nothing_from_a_warm_cache(server, run):
    server.client().load(run)
    with pytest.raises(tk.InvalidInputError, match="reaches only the project"):
        server.client(project="other").load(run)


@contextmanager
def through(server, spoil):
    """A client whose large replies, which are its blocks, pass through `spoil`."""
    with spoiling(server.port, lambda data: spoil(data) if len(data) > 9999 else data) as port:
        yield tk.Registry(f"http://127.0.0.1:{port}", token=server.secret)


def flipped(data):
    return data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]


@pytest.mark.parametrize("spoil", [flipped, lambda data: None], ids=["a flipped bit", "a hang-up"])
def test_a_reply_that_is_spoiled_once_is_fetched_again(server, run, spoil):
    left = [spoil]
    with through(server, lambda data: left.pop()(data) if left else data) as client:
        assert_same(client.load(run), model(1))
    assert not left


def test_bytes_that_always_arrive_changed_are_refused_and_not_cached(server, run):
    spoils = [flipped]
    with through(server, lambda data: spoils[0](data)) as client:
        with pytest.raises(tk.CorruptError, match="on the way from"):
            client.load(run)
        spoils[0] = bytes
        assert_same(client.load(run), model(1))


def test_a_forked_child_uses_connections_of_its_own(server, run):
    client = server.client()
    client.get(run)
    if not (child := os.fork()):
        try:
            os._exit(0 if all(client.get(run).step == 1 for _ in range(20)) else 1)
        finally:
            os._exit(1)
    assert all(len(client.checkpoints(run)) == 1 for _ in range(20))
    assert os.waitpid(child, 0)[1] == 0


def test_a_restart_of_the_server_loses_no_lease_and_no_call(registry, tmp_path):
    first = saved(registry, model(1), step=1)
    saved(registry, model(2), step=2)
    with Server(registry, tmp_path) as server:
        client, hold = server.client(), new_id()
        backend_of(client).holds.lease(hold, first.ref, "me")
        assert backend_of(client).holds.renew(hold)
        server.kill()
        assert registry.prune(keep=tk.Keep(last=1)).removed == []
        restart = threading.Thread(target=server.start)
        restart.start()
        assert_same(client.load(first), model(1))
        restart.join()
        backend_of(client).holds.release(hold)
    assert len(registry.prune(keep=tk.Keep(last=1)).removed) == 1


def test_a_wrong_address_is_named_at_once(server):
    with pytest.raises(tk.UnavailableError, match=r"Cannot reach http://127.*refused"):
        tk.Registry(f"http://127.0.0.1:{free_ports(1)[0]}", token="t").weights("run")
    with pytest.raises(tk.InvalidInputError, match="Cannot form a request"):
        tk.Registry("http://127.0.0.1:port", token="t").runs()


def test_another_kind_of_server_is_named_as_such(s3):
    with pytest.raises(tk.UnavailableError, match="not as a tensorkeep server does"):
        tk.Registry(s3.endpoint, token="t").runs()


def test_a_missing_or_mangled_token_is_explained_and_not_shown(server):
    with pytest.raises(tk.InvalidInputError, match=r"needs a token.*TENSORKEEP_TOKEN"):
        tk.Registry(server.url).runs()
    with pytest.raises(tk.InvalidInputError, match="no token has") as raised:
        tk.Registry(server.url, token=f"Bearer {server.secret}")
    assert server.secret not in str(raised.value)


def test_serve_explains_a_busy_port_and_a_missing_registry(registry, cli):
    assert "No registry at" in cli(registry, "serve").err
    cli(registry, "init", "--mlflow", "off")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli(registry, "serve", "--port", taken.getsockname()[1])
    assert (refused.code, "Address already in use. Choose another" in refused.err) == (1, True)


def test_requests_add_nothing_to_a_log_at_info(server, caplog):
    caplog.set_level(logging.INFO)
    server.client().runs()
    logging.getLogger("httpx").info("the program's own")
    assert caplog.messages == ["the program's own"]


def test_a_newer_servers_fields_and_statuses_are_no_error():
    sent = {"name": "eval", "status": "queued", "time": "2026-03-01T12:00:00+00:00", "queue": 3}
    found = wire.decode(sent | {"metrics": {}, "details": {}, "error": None}, tk.Evaluation)
    assert (found.status, found.time.hour) == ("queued", 12)
