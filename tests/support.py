"""What tests do when a service or a sample file is not there."""

import os
from pathlib import Path

import pytest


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
