import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

import tensorkeep as tk
from tensorkeep.vault import sqlite_uris
from tests.support import eventually


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    SqlAlchemyStore(sqlite_uris.of_sqlite(path), "mlflow-artifacts:/").engine.dispose()
    return path


@pytest.fixture(scope="session")
def embedded_database(tmp_path_factory):
    from tensorkeep.tracking.connection import connect

    path = tmp_path_factory.mktemp("embedded") / "mlflow.db"
    connect(sqlite_uris.of_sqlite(path), path)
    return path


@pytest.fixture
def use_mlflow(monkeypatch):
    """Points MLflow's own functions, such as download_artifacts, at a URI for one test."""
    import mlflow

    def use(uri):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        return mlflow.MlflowClient(uri)

    return use


class InProcess:
    """A registry whose mirror runs in the test's process and only when told to."""

    def __init__(self, folder, use_mlflow):
        from tensorkeep.tracking.service import Service

        self.folder = folder
        self.registry = tk.Registry(folder, mlflow=False)
        self.uri = sqlite_uris.of_sqlite(folder / "mlflow.db")
        self.client = use_mlflow(self.uri)
        self.service = Service(str(folder), self.uri)

    def sync(self):
        return self.service.sync(self.uri)

    def runs(self, project="default"):
        experiment = self.client.get_experiment_by_name(project).experiment_id
        return self.client.search_runs([experiment], order_by=["start_time"])

    def models(self, project="default"):
        experiment = self.client.get_experiment_by_name(project).experiment_id
        return {m.name: m for m in self.client.search_logged_models([experiment])}

    def history(self, run, key):
        return sorted(
            (m.step, m.value) for m in self.client.get_metric_history(run.info.run_id, key)
        )

    def registered(self, *checkpoints):
        return self.service.registered(self.uri, [each.id for each in checkpoints])


@pytest.fixture
def in_process(use_mlflow):
    return lambda folder: InProcess(folder, use_mlflow)


@pytest.fixture
def local(tmp_path, embedded_database, in_process):
    folder = tmp_path / "my runs..1"
    folder.mkdir()
    shutil.copy(embedded_database, folder)
    return in_process(folder)


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.folder = folder
        self.process = None

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1"]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--backend-store-uri", sqlite_uris.of_sqlite(self.folder / "server.db")]
        command += ["--artifacts-destination", str(self.folder / "files")]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(self.answers, 120)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True
        return False

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def stop(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    server = Server(tmp_path_factory.mktemp("server"))
    shutil.copy(empty_database, server.folder / "server.db")
    try:
        server.start()
        yield server
    finally:
        server.stop()
