import time

import pytest

from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import checkpoints
from tests.support import repo_of


class ModelRegistry:
    """Stands where maintenance asks MLflow. `versions` is None while there is no answer."""

    def __init__(self, registry):
        self.versions = {}
        self.meanwhile = lambda: None
        with repo_of(registry).change() as tx:
            checkpoints.update(tx, checkpoints.all_ids(tx), mirrored=1)
        backend_of(registry).mirror.registered = self

    def __call__(self, ids):
        versions = self.versions
        answer = versions and {each: versions[each] for each in ids if each in versions}
        action, self.meanwhile = self.meanwhile, lambda: None
        action()
        return None if answer is None else dict(answer)


@pytest.fixture
def mirrored():
    """mirrored(registry) makes its checkpoints known to a model registry that the test controls."""
    return ModelRegistry


@pytest.fixture
def wait(monkeypatch):
    """wait(hours) moves the clock, which is also a SQLite catalog's."""

    def move(hours):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + hours * 3600)

    return move
