"""Where and how a run was started."""

import platform
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkeep.configs import redacted_text
from tensorkeep.installed import own_version, version_of

_LIBRARIES = ("torch", "numpy", "lightning", "transformers", "mlflow")


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "tensorkeep": own_version()}
    return found | {name: version for name in _LIBRARIES if (version := version_of(name))}


def _git_commit() -> str | None:
    """That of the script's repository, else of the working folder's."""
    script = Path(sys.argv[0] if sys.argv else "")
    in_project = script.is_file() and not script.resolve().is_relative_to(sys.prefix)
    for folder in [script.parent, Path()] if in_project else [Path()]:
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "rev-parse", "HEAD"]
            done = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=5)
            return done.stdout.decode().strip()
    return None


def describe() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "git_commit": _git_commit(),
        "command": redacted_text(shlex.join(sys.orig_argv)),
        "versions": _versions(),
    }


def active_mlflow_run() -> tuple[str, str] | None:
    """The tracking URI and id of the MLflow run that is active on this thread."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or not hasattr(mlflow, "active_run") or (run := mlflow.active_run()) is None:
        return None
    return mlflow.get_tracking_uri(), run.info.run_id
