import shutil

import pytest

import tensorkeep as tk
from tensorkeep.tracking import sqlite_uris
from tests.tracking.servers import Server


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    SqlAlchemyStore(sqlite_uris.of_sqlite(path), "mlflow-artifacts:/").engine.dispose()
    return path


@pytest.fixture(scope="session")
def embedded_database(tmp_path_factory):
    from tensorkeep.tracking.mlflow_client import connect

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
        from tensorkeep.tracking.worker_service import WorkerService

        self.folder = folder
        self.registry = tk.Registry(folder, mlflow=False)
        self.uri = sqlite_uris.of_sqlite(folder / "mlflow.db")
        self.client = use_mlflow(self.uri)
        self.service = WorkerService(str(folder), self.uri)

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


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    server = Server(tmp_path_factory.mktemp("server"))
    shutil.copy(empty_database, server.folder / "server.db")
    try:
        server.start()
        yield server
    finally:
        server.stop()
