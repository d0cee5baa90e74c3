"""`tensorkeep serve` as a process of its own."""

import os
import re
import subprocess
import sys

import httpx

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import tokens
from tensorkeep.store.layout import new_id
from tests.support import repo_of


class Server:
    def __init__(self, registry, folder, *flags, **environment):
        self._flags = flags
        self.registry, self.log, self.port = registry, folder / "server.log", 0
        self._environment = environment | {"TENSORKEEP_CACHE": str(folder / "server-cache")}

    def __enter__(self):
        repo_of(self.registry).open(create=True)
        if self.registry.mlflow_uri is None:  # Record that, or the server would make an MLflow.
            backend_of(self.registry).admin.initialize()
        self.secret = self.token()
        self.start()
        self.http = httpx.Client(
            base_url=self.url, headers=bearer(self.secret), timeout=60, trust_env=False
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.kill()

    def start(self):
        command = ["--url", self.registry._url, "serve", "--port", str(self.port), *self._flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tensorkeep", *command],
                env=os.environ | self._environment,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        found = re.search(r" at (http://127\.0\.0\.1:(\d+))", self.process.stdout.readline())
        assert found, self.log.read_text()
        self.url, self.port = found[1], int(found[2])

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def token(self, scope="evaluate", project=None, hide_secrets=False):
        with repo_of(self.registry).database.write() as tx:
            return tokens.create(tx, new_id(), scope, project, hide_secrets)

    def client(self, **token):
        return tk.Registry(self.url, token=self.token(**token) if token else self.secret)

    def sent(self, route):
        """The bytes that the route has sent so far."""
        return self._count("sent", route)

    def received(self, route):
        return self._count("received", route)

    def _count(self, way, route):
        pattern = rf'tensorkeep_{way}_bytes_total{{route="{route}"}} (\S+)'
        found = re.search(pattern, self.http.get("/metrics").text)
        return int(float(found[1])) if found else 0


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}
