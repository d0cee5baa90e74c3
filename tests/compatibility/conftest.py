import shutil
import subprocess
from pathlib import Path

import pytest

COMMIT = "6d06ad0bbd5f8b3f9caabb690759f3cab75d4ac5"


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    return unpack_first_release(tmp_path_factory.mktemp("first-release"))


def unpack_first_release(folder):
    """Its folder `registry`, with `migrations` beside it."""
    command = ["git", "archive", "--output", folder / "old.zip", COMMIT, "registry", "migrations"]
    if not shutil.which("git") or subprocess.run(command, cwd=Path(__file__).parents[2]).returncode:
        pytest.skip(f"the first release needs git, and a history that holds {COMMIT:.7}")
    shutil.unpack_archive(folder / "old.zip", folder)
    return folder / "registry"
