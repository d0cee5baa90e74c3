"""What the tests share."""

import json
import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.version import Version

from tensorkeep.api.registry import backend_of


def missing(reason):
    """Skip on a user's machine; fail in CI, where everything must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def has(package, release):
    return Version(version(package)) >= Version(release)


def needs(package, release):
    """Skip what `make test-oldest` cannot do, for want of a library's own feature."""
    if not has(package, release):
        pytest.skip(f"this takes {package} {release}")


def uncompiled():
    """A block in which `torch.compile` does nothing. torchao's step would compile for a minute."""
    import torch._dynamo

    if has("torch", "2.6"):
        return torch.compiler.set_stance("force_eager")
    return torch._dynamo.config.patch(disable=True)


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
