import pytest

import tensorkeep as tk
from tests.server.serving import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with Server(tk.Registry(folder / "registry", mlflow=False), folder) as running:
        yield running
