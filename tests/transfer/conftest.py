import pytest

import tensorkeep as tk
from tests.server.conftest import project, server

__all__ = ["project", "server"]


@pytest.fixture
def other(tmp_path):
    """A second folder registry, which does not exist yet."""
    return tk.Registry(tmp_path / "other", mlflow=False)
