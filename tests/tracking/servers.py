"""A real `mlflow server` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

from tensorkeep.tracking import sqlite_uris
from tests.support import eventually


class Server:
    def __init__(self, folder, *options, python=sys.executable, **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.folder = folder
        self.process = None
        self._command = [python, "-m", "mlflow", "server", "--workers", "1", *options]
        self._environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **environment}

    def start(self):
        command = [*self._command, "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--backend-store-uri", sqlite_uris.of_sqlite(self.folder / "server.db")]
        command += ["--artifacts-destination", str(self.folder / "files")]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        eventually(self.answers, 120)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True
        return False

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def stop(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()
