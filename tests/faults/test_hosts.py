"""A folder registry that is written from several hosts, each a namespace with a name of its own."""

import ctypes
import logging
import os
import signal
import socket
from datetime import UTC, datetime
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import sqlalchemy as sa
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tests.faults.processes import Child
from tests.server.serving import Server
from tests.states import saved
from tests.support import eventually, missing, repo_of

CLONE_NEWUTS = 0x04000000


def on_host(registry, say, name, work):
    """Say the warnings that `work` gives on a host of that name, or None without the right."""
    if ctypes.CDLL(None).unshare(CLONE_NEWUTS):
        return say(None)
    socket.sethostname(name)
    logging.getLogger("tensorkeep").addHandler(heard := BufferingHandler(100))
    work(registry)
    say([record.getMessage() for record in heard.buffer])
    return signal.pause()  # Until it is killed: at an exit, its open runs would be closed.


def warnings_on(name, registry, work):
    with Child(registry, on_host, name, work) as child:
        found = child.hear()
    return missing("this user may not make a UTS namespace") if found is None else found


def train(registry):
    for name in ("second", "third"):
        saved(tk.Registry(registry._url, mlflow=False), {"w": torch.ones(2)}, name)


def pin(registry):
    registry.pin("old")


def prune(registry):
    registry.prune("old", keep=tk.Keep(last=1))


def collect(registry):
    registry.gc()


def make_a_token(registry):
    backend_of(registry).admin.create_token(f"t{os.getpid()}", "read", None, False)


def read(registry):
    assert registry.runs()
    registry.load("old")


@pytest.fixture
def registry(registry):
    for step in range(2):
        saved(registry, {"w": torch.full([2], step)}, "old", step=step)
    return registry


@pytest.mark.parametrize("work", [train, pin, prune, collect, make_a_token])
def test_a_direct_write_beside_another_hosts_live_run_warns_once(registry, work):
    with registry.start_run("live"):
        (warning,) = warnings_on("node-b", registry, work)
    assert f"The host {socket.gethostname()} has the live run default/live" in warning
    assert "from node-b" in warning
    assert "`tensorkeep serve`" in warning


def test_reads_the_same_host_and_runs_that_ended_give_no_warning(registry):
    with registry.start_run("live"):
        assert warnings_on("node-b", registry, read) == []
        assert warnings_on(socket.gethostname(), registry, train) == []
    assert warnings_on("node-b", registry, leave_open) == []
    assert registry.run("killed").status == "lost"
    assert warnings_on("node-c", registry, train) == []


def leave_open(registry):
    registry.start_run("killed")


def train_through(url, secret, _):
    tk.Registry(url, token=secret).start_run("remote")  # Its lifetime outlasts this process.


def test_a_run_that_comes_through_a_server_belongs_to_the_servers_host(registry, tmp_path):
    with Server(registry, tmp_path, "--schedule", "1s") as server:
        remote = partial(train_through, server.url, server.token("train"))
        assert warnings_on("node-b", registry, remote) == []
        assert registry.run("remote").status == "running"
        for work in (make_a_token, collect):
            assert warnings_on(socket.gethostname(), registry, work) == []
        (warning,) = warnings_on("node-b", registry, collect)
        assert f"The host {socket.gethostname()} has the live run default/remote" in warning
        since = datetime.now(UTC)
        eventually(lambda: (done := registry.status().last_pass) and done.started > since)
    assert "tensorkeep serve" not in server.log.read_text()


def test_postgres_is_for_several_hosts(postgres_url, tmp_path):
    registry = tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)
    with registry.start_run("live"):
        assert warnings_on("node-b", registry, train) == []


def test_changes_in_quick_succession_share_a_look(registry, monkeypatch):
    statements, repo = [], repo_of(tk.Registry(registry._url))
    monkeypatch.setattr("tensorkeep.repository.hosts._SECONDS_BETWEEN_LOOKS", 3600)
    sa.event.listen(
        repo.database._engine, "before_cursor_execute", lambda *each: statements.append(each[2])
    )
    for _ in range(5):
        repo.changed(lambda tx: None)
    assert sum("tk_runs.host" in each for each in statements) == 1
