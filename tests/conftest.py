import logging
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

import tensorkeep as tk
from tests.support import Finished

pytest_plugins = ["tests.blank_catalog", "tests.scheduling", "tests.services"]

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The suite runs in parallel, where spinning OpenMP threads would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests' servers are on this machine, but most stand for one that is not.
os.environ["TENSORKEEP_SHARED_STORE"] = "off"
# A busy machine can make its loopback look slow, and so change the bytes that tests count.
os.environ["TENSORKEEP_DELTAS"] = "off"
# A shell starts a background job with Ctrl-C ignored, which tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path_factory):
    for name in ("TENSORKEEP_URL", "TENSORKEEP_TOKEN", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TENSORKEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
    # Streamlit's AppTest replaces the main module, which spawned processes would then run.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield
    # Lightning's MLFlowLogger sets the URI for the whole process.
    if mlflow := sys.modules.get("mlflow"):
        mlflow.set_tracking_uri(None)


@pytest.fixture
def registry(tmp_path):
    """A folder registry with no mirror."""
    return tk.Registry(tmp_path / "registry", mlflow=False)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process: cli(registry, "ls", "run") -> .code, .out, .err, .json."""

    def run(registry, *arguments):
        from tensorkeep.cli.main import main

        url = [] if registry is None else ["--url", getattr(registry, "_url", str(registry))]
        monkeypatch.setattr(sys, "argv", ["tensorkeep", *url, *map(str, arguments)])
        log = logging.getLogger("tensorkeep")
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(log, "handlers", [])
            patch.setattr(log, "propagate", True)
            main()
        return Finished(ended.value.code or 0, *capsys.readouterr())

    return run
