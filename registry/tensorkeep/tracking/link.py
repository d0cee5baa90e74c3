"""The caller's end of the worker process.

One socket joins the two. A bare byte on it wakes the worker. A call passes a fresh socket with
its byte and talks over that, so calls from several threads need no lock and no reader thread, and
one that is given up leaves nothing behind.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

from tensorkeep import errors

# Before its answer, the worker writes an empty line whenever MLflow shows a sign of life.
PULSE = b"\n"
SETTINGS = "_TENSORKEEP_WORKER"

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The outbox does the retrying. MLflow's own would block for minutes and could create twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# These would tie what the worker logs to whatever the caller is doing with MLflow.
_WITHHELD = {"MLFLOW_RUN_ID", "MLFLOW_ACTIVE_MODEL_ID", "_MLFLOW_ACTIVE_MODEL_ID"}


class Link:
    """Starts a worker for a registry when one is needed. `home` is that registry's MLflow."""

    def __init__(self, registry: str) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._worker: _Worker | None = None

    def wake(self, home: str) -> None:
        # A full buffer holds enough wake-ups already.
        with contextlib.suppress(BlockingIOError):
            self._running(home).control.send(b"w")

    def call(self, home: str, request: list[Any], patience: float, limit: float | None) -> Any:
        """The answer. TimeoutError after `limit` seconds, or after a silence of `patience`."""
        deadline = None if limit is None else time.monotonic() + limit
        try:
            worker = self._running(home)
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    socket.send_fds(worker.control, [b"c"], [theirs.fileno()])
                ours.settimeout(patience)
                ours.sendall(json.dumps(request).encode() + b"\n")
                answer = _receive(ours, patience, deadline)
        except TimeoutError:
            raise
        except OSError as error:
            raise errors.UnavailableError(
                f"The process that talks to MLflow stopped or could not start ({error})."
            ) from None
        if "error" in answer:
            raise getattr(errors, answer["error"])(answer["message"])
        return answer["result"]

    def _running(self, home: str) -> "_Worker":
        if self._owner != os.getpid():  # A forked child gets a worker of its own, if it ever asks.
            self._lock, self._owner, self._worker = threading.Lock(), os.getpid(), None
        with self._lock:
            worker = self._worker
            if worker is None or worker.home != home or worker.process.poll() is not None:
                worker = self._worker = _Worker(self._registry, home)
            return worker


class _Worker:
    """The process ends when this object is collected, or when its parent ends."""

    def __init__(self, registry: str, home: str) -> None:
        self.home = home
        environment = {k: v for k, v in os.environ.items() if k not in _WITHHELD} | _ENVIRONMENT
        # In the environment, because a command line is visible to every user of the machine.
        environment[SETTINGS] = json.dumps([registry, home, os.getpid()])
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                # -P: a user's own mlflow.py in the working directory must not be imported.
                [sys.executable, "-P", "-m", "tensorkeep.tracking.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Out of reach of Ctrl-C, so that `close` can still flush.
            )
        stop = weakref.finalize(self, _stop, self.process, self.control, os.getpid())
        # Runs are closed at exit too, and need the worker. It ends by itself when this process has.
        stop.atexit = False


def _receive(channel: socket.socket, patience: float, deadline: float | None) -> Any:
    answer = bytearray()
    while not answer.endswith(b"\n"):
        left = patience if deadline is None else min(patience, deadline - time.monotonic())
        if left <= 0:
            raise TimeoutError
        channel.settimeout(left)
        if not (data := channel.recv(1 << 16)):
            raise ConnectionResetError("it gave no answer")
        answer += data if answer else data.lstrip(PULSE)
    return json.loads(answer)


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    with control:
        if os.getpid() != owner:
            return
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)  # Unlike close, this counts for forked copies too.
    try:
        process.wait(2)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
