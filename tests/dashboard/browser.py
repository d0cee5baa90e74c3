"""A real dashboard process and a real Chromium, for the tests and the benchmark."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.support import eventually, missing

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    # The first has no windows of its own to draw, and so takes less CPU.
    names = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
    found = map(shutil.which, names)
    executable = next(filter(None, found), None) or missing("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_FLAGS)


@contextmanager
def dashboard(folder, *options, **environment):
    """Serves the registry in `folder`/registry. Yields the process, with its `address`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "TENSORKEEP_URL": str(folder / "registry"),
        "TENSORKEEP_CACHE": str(folder / "cache"),
        "TENSORKEEP_UI_PASSWORD": "",
        **environment,
    }
    command = [sys.executable, "-m", "tensorkeep", "ui", "--port", str(port), *map(str, options)]
    log = folder / f"dashboard-{port}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):

        def listening():
            assert process.poll() is None, log.read_text()
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listening)
            process.address, process.log = f"http://127.0.0.1:{port}", log
            yield process
        finally:
            process.kill()
