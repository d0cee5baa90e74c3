"""The services of docker/compose.yaml as local processes, on loopback and on free ports."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

from tests.services import free_ports, seaweed_ports
from tests.support import eventually, missing

DOCKER = Path(__file__).parents[2] / "docker"
SOURCE = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
"""For a process with an environment of its own, so that it imports what the tests do."""


def filled_in():
    """Every variable that the example file leaves empty."""
    names = re.findall(r"^(\w+)=$", (DOCKER / ".env.example").read_text(), re.MULTILINE)
    return {name: secrets.token_hex(12) for name in names} | {"ADDRESS": "127.0.0.1"}


def configuration(folder, variables):
    compose = shutil.which("docker-compose") or missing("docker-compose is not on PATH")
    files = ["--file", DOCKER / "compose.yaml", "--env-file", DOCKER / ".env.example"]
    # `config` needs no engine, and is given none to find.
    alone = {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/no-engine"}
    return subprocess.run(
        [compose, *files, "config", "--format", "json"],
        env=variables | alone,
        capture_output=True,
        text=True,
    )


class Stack:
    """All but PostgreSQL, whose image has a start-up script of its own: that server is given."""

    def __init__(self, folder, postgres, postgres_url, variables):
        for program in ("weed", "curl", "wget"):
            if not shutil.which(program):
                missing(f"{program} is not on PATH")
        self.folder, self._processes = folder, []
        self.services = json.loads(configuration(folder, variables).stdout)["services"]
        *self._weed, mlflow, server, dashboard = free_ports(11)
        self.ports = {5000: mlflow, 8000: server, 8501: dashboard, 8333: self._weed[6]}
        self._path = [Path(sys.executable).parent, postgres.programs, os.environ["PATH"]]
        self._local = {
            "//tensorkeep@postgres:5432/tensorkeep": postgres_url.removeprefix("postgresql:"),
            "5432": str(postgres.port),
            "//s3": "//127.0.0.1",
            "0.0.0.0": "127.0.0.1",
            "9333": f"{self._weed[0]}.{self._weed[1]}",
            **{str(port): str(free) for port, free in self.ports.items()},
        }

    def _here(self, name, text):
        table = self._local | {"/data": str(self.folder / name), "$$": "$"}
        pattern = "|".join(
            rf"(?<=[:=]){key}\b" if key.isdigit() else re.escape(key) for key in table
        )
        return re.sub(pattern, lambda found: table[found[0]], text)

    def environment(self, name):
        own = self.services[name].get("environment", {})
        return {
            "PATH": os.pathsep.join(map(str, self._path)),
            "HOME": str(self.folder / name),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            **SOURCE,
        } | {key: self._here(name, value) for key, value in own.items()}

    def _spawn(self, name, words):
        (self.folder / name).mkdir(exist_ok=True)
        with (self.folder / f"{name}.log").open("a") as log:
            return subprocess.Popen(
                words,
                env=self.environment(name),
                cwd=self.folder / name,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start(self, name):
        service = self.services[name]
        words = [self._here(name, word) for word in service["entrypoint"] or service["command"]]
        if name == "s3":
            words = ["weed", *words, *seaweed_ports(self._weed, self.folder / name)]
        self._processes.append(process := self._spawn(name, words))
        return process

    def wait(self, name, process):
        """Until its own health check passes; or, if it has none, until it has succeeded."""
        check = self.services[name].get("healthcheck")
        if not check:
            assert process.wait(120) == 0, self.log(name)
            return

        def healthy():
            assert process is None or process.poll() is None, self.log(name)
            words = [self._here(name, word) for word in check["test"][1:]]
            return self._spawn(name, words).wait() == 0 or time.sleep(0.3)

        eventually(healthy, 180)

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        order = TopologicalSorter(needs)
        order.prepare()
        while order.is_active():
            ready = order.get_ready()
            started = {name: None if name == "postgres" else self.start(name) for name in ready}
            for name, process in started.items():
                self.wait(name, process)
            order.done(*ready)

    def down(self):
        for process in reversed(self._processes):
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
