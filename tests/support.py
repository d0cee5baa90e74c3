"""What the tests share."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tensorkeep.api.registry import backend_of


def missing(reason):
    """Skip on a user's machine; fail in CI, where everything must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def sample(relative):
    """A real public file under $TENSORKEEP_SAMPLES."""
    root = os.environ.get("TENSORKEEP_SAMPLES")
    if not root or not Path(root, relative).exists():
        missing(f"$TENSORKEEP_SAMPLES does not name a folder that holds {relative}")
    return Path(root, relative)


def eventually(check, seconds=60):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def repo_of(registry):
    """The repository under a registry that is connected directly."""
    return backend_of(registry).repo
