"""What only a database server can do to its clients."""

import itertools
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import tables
from tests.server.serving import Server
from tests.services import free_ports, spoiling
from tests.states import saved
from tests.support import eventually


@pytest.fixture
def registry(postgres_url, tmp_path):
    return tk.Registry(postgres_url, store=tmp_path / "store", mlflow=False)


@pytest.fixture
def sql(postgres, postgres_url):
    with postgres.connect(postgres_url.rpartition("/")[2]) as connection:
        yield connection


def weights(step):
    return {"w": torch.full([5000], float(step))}


def test_a_crash_in_mid_training_loses_and_doubles_nothing(registry, postgres):
    with registry.start_run("r") as run:
        for step in range(3):
            run.log({"loss": step}, step=step)
            run.save(weights(step), step=step)
        postgres.stop()
        try:
            # These return while the server is down, or the test never gets to start it.
            for step in range(3, 1000):
                run.log({"loss": step}, step=step)
        finally:
            restart = threading.Thread(target=postgres.start)
            restart.start()
        for step in (999, 1000):
            run.save(weights(step), step=step)
    restart.join()
    found = registry.checkpoints("r")
    assert [(c.step, registry.weights(c)["w"][0]) for c in found] == [
        (step, step) for step in (0, 1, 2, 999, 1000)
    ]
    assert registry.history("r", "loss") == [(step, step) for step in range(1000)]
    assert registry.history("r", "loss", abandoned=True) == []
    assert (registry.run("r").status, registry.verify().ok) == ("finished", True)


def test_commits_whose_answers_are_lost_take_effect_once(registry, postgres, postgres_url):
    """The server commits, and the connection breaks before the client hears of it."""
    saved(registry, weights(0), "first")
    commits, lost = itertools.count(), []

    def lose(data):
        committed = b"COMMIT\0" in data and armed.is_set()
        return lost.append(data) if committed and next(commits) % 5 == 0 else data

    armed = threading.Event()
    with spoiling(postgres.port, lose) as port:
        cut = tk.Registry(postgres_url.replace(str(postgres.port), str(port), 1), mlflow=False)
        cut.runs()
        armed.set()
        with cut.start_run("r") as run:
            for step in range(7):
                run.log({"loss": step}, step=step)
                assert run.save(weights(step), step=step).result().step == step
    assert len(lost) > 7
    assert [each.name for each in registry.runs()] == ["first", "r"]
    assert [c.step for c in registry.checkpoints("r")] == list(range(7))
    assert registry.history("r", "loss") == [(step, step) for step in range(7)]
    assert registry.verify().ok


FREEZES = {
    "between statements": "freeze()",
    "in a batch": """
    raw = tx.connection.connection.driver_connection
    with raw.pipeline():
        raw.execute("SELECT 1").fetchall()
        freeze()""",
}


@pytest.mark.parametrize("where", FREEZES)
def test_a_frozen_client_does_not_keep_the_gate(registry, postgres_url, monkeypatch, where):
    first = saved(registry, weights(1))
    script = f"""
import os, signal
from tensorkeep.catalog import schema
from tensorkeep.catalog.database import Database
def freeze():
    print("inside", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
with Database({postgres_url!r}).gate() as tx:
    schema.update(tx, mlflow="written by the frozen client")
    {FREEZES[where]}
"""
    monkeypatch.setenv("TENSORKEEP_LEASE_SECONDS", "1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as frozen:
        try:
            assert frozen.stdout.readline() == b"inside\n"
            assert registry.pin(first).pinned
            frozen.send_signal(signal.SIGCONT)
            assert frozen.wait(60) == 1
        finally:
            frozen.kill()
    assert tk.Registry(postgres_url).mlflow_uri is None


def test_a_client_that_meets_an_old_schema_says_so_and_leaves_it(registry, postgres_url, sql, cli):
    saved(registry, weights(1))
    sql.execute(f"UPDATE {tables.VERSION_TABLE} SET version_num = '0000'")
    for call in (tk.Registry.runs, lambda r: r.start_run("r"), lambda r: r.weights("run")):
        with pytest.raises(tk.ConflictError, match=r"has schema 0000.*`tensorkeep migrate`"):
            call(tk.Registry(postgres_url, mlflow=False))
    for command in ("init", "serve"):
        assert "tensorkeep migrate" in cli(postgres_url, command).err
    assert sql.execute(f"SELECT * FROM {tables.VERSION_TABLE}").fetchall() == [("0000",)]


def test_eight_processes_create_one_registry_and_get_eight_names(postgres_url, tmp_path, sql):
    script = f"""if True:
        import multiprocessing, alembic.command, psycopg
        import tensorkeep as tk, tensorkeep.api.run, tensorkeep.training.start
        forking = multiprocessing.get_context("fork")
        barrier = forking.Barrier(8)

        def start():
            registry = tk.Registry({postgres_url!r}, store={str(tmp_path)!r}, mlflow=False)
            barrier.wait()
            registry.start_run("r").close()

        children = [forking.Process(target=start) for _ in range(8)]
        [each.start() for each in children], [each.join() for each in children]"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""
    names = {run.name for run in tk.Registry(postgres_url).runs()}
    assert names == {"r", *(f"r_{number}" for number in range(1, 8))}
    assert sql.execute("SELECT count(*) FROM tk_registry").fetchone() == (1,)


def test_a_refusal_that_waiting_cannot_cure_is_not_retried(registry, postgres_url, sql):
    first = saved(registry, weights(1))
    with pytest.raises(tk.InvalidInputError, match="NUL"):
        backend_of(registry).checkpoints.record(first.ref, {}, "eval", error="a\0b")
    sql.execute(f"ALTER DATABASE {sql.info.dbname} SET default_transaction_read_only = on")
    reader = tk.Registry(postgres_url, mlflow=False)
    assert reader.weights(first)["w"][0] == 1
    with ThreadPoolExecutor() as pool, pytest.raises(tk.UnavailableError, match="read-only"):
        pool.submit(reader.pin, first).result(30)


@pytest.mark.parametrize("password", ["hunter2", "hun@hunter2", "hun/hunter2"])
def test_a_wrong_url_fails_at_once_without_its_password(password):
    url = f"postgresql://me:{password}@127.0.0.1:{free_ports(1)[0]}/db"
    with pytest.raises(tk.TensorkeepError, match="URL") as raised:
        tk.Registry(url).runs()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_the_server_is_unhealthy_while_the_database_is_down(registry, postgres, tmp_path):
    saved(registry, weights(1))
    with Server(registry, tmp_path) as server, ThreadPoolExecutor() as pool:
        client = server.client()
        assert server.http.get("/healthz").status_code == 200
        postgres.stop()
        try:
            down = server.http.get("/healthz")
            loading = pool.submit(client.weights, "run")
            eventually(lambda: server.log.read_text().count("Cannot use the catalog") > 2)
        finally:
            postgres.start()
        assert (down.status_code, "postgresql" in down.text) == (503, False)
        assert loading.result()["w"][0] == 1
        assert server.http.get("/healthz").status_code == 200
