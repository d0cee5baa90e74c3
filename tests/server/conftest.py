import pytest

import tensorkeep as tk
from tensorkeep.store.layout import new_id
from tests.server.serving import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One for most tests, which keep apart by their projects."""
    folder = tmp_path_factory.mktemp("served")
    with Server(tk.Registry(folder / "registry", mlflow=False), folder) as running:
        yield running


@pytest.fixture
def direct(server):
    return server.registry


@pytest.fixture
def project():
    return f"p{new_id()[:8]}"
