import pytest

import tensorkeep as tk
from tests.server.conftest import project, server

__all__ = ["project", "server"]


@pytest.fixture(params=["folder", "postgres", "http"])
def anywhere(request, registry, tmp_path):
    """A registry that other tests may share, so keep to `project`."""
    if request.param == "http":
        return request.getfixturevalue("server").client(scope="manage")
    if request.param == "folder":
        return registry
    return tk.Registry(request.getfixturevalue("postgres_url"), store=tmp_path / "s", mlflow=False)
