"""Starting the MLflow worker process, and calling it.

One socket joins the two processes. A bare byte on it wakes the worker. A call passes a fresh socket
with its byte and talks over that, so calls from several threads need no lock and no reader thread,
and a call that is given up leaves nothing behind.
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
from collections.abc import Callable
from typing import Any

from tensorkeep import errors
from tensorkeep.tracking import databricks, sqlite_uris

# Before its answer, the worker writes an empty line whenever MLflow shows a sign of life.
PULSE = b"\n"
# The answer of a worker that began to import MLflow at a low priority, on a machine too busy for
# that. It has done nothing, and a new one is asked.
STARVED = {"starved": "yes"}
SETTINGS = "_TENSORKEEP_WORKER"
# A worker holds 230 MB, and a new one takes seconds of CPU to import MLflow.
_IDLE_SECONDS = 120

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The outbox retries. MLflow's own retries would block for minutes and could create twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # A connection that stayed open would go on using a SQLite file that was moved or replaced.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# These would tie what the worker logs to whatever the caller is doing with MLflow.
_WITHHELD = {"MLFLOW_RUN_ID", "MLFLOW_ACTIVE_MODEL_ID", "_MLFLOW_ACTIVE_MODEL_ID"}
# SQLAlchemy refuses these where there is no pool.
_WITHHELD |= {"MLFLOW_SQLALCHEMYSTORE_POOL_SIZE", "MLFLOW_SQLALCHEMYSTORE_MAX_OVERFLOW"}

_clients: "weakref.WeakValueDictionary[object, WorkerClient]" = weakref.WeakValueDictionary()


def shared(registry: str) -> "WorkerClient":
    """The client that all `Registry` objects of a URL share.

    A worker keeps the environment that it started with, so a change of MLflow's account or Model
    Registry gets a new client.
    """
    account = frozenset(
        (name, os.environ.get(name))
        for name in list(os.environ)
        if name.startswith("MLFLOW_TRACKING_") and name != "MLFLOW_TRACKING_URI"
    )
    key = registry, account, sqlite_uris.model_registry()
    return _clients.setdefault(key, WorkerClient(registry))


class WorkerClient:
    """Starts a worker when one is needed. `main_uri` is the MLflow that the registry mirrors to."""

    def __init__(self, registry: str) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._worker: _Process | None = None

    def wake(self, main_uri: str) -> None:
        """Have the worker send what waits in the outbox. Returns at once."""
        if databricks.is_named(main_uri):
            return
        # A full buffer holds enough wake-ups already.
        with contextlib.suppress(BlockingIOError):
            self._send(main_uri, lambda control: control.send(b"w"))

    def call(
        self, main_uri: str, request: list[Any], patience: float, limit: float | None
    ) -> tuple[Any, list[str]]:
        """Call a method of the worker's `WorkerService`. Returns its result, and any warnings.

        `request` is the method's name and its arguments. Raises TimeoutError after `limit` seconds
        in all, or after `patience` seconds without a sign of life.
        """
        deadline = None if limit is None else time.monotonic() + limit
        replaced = False
        try:
            while (answer := self._ask(main_uri, request, patience, deadline)) == STARVED:
                replaced = True
            if replaced:  # The starved one had been woken, and had sent nothing.
                self.wake(main_uri)
        except TimeoutError:
            raise
        except OSError as error:
            raise errors.UnavailableError(
                f"The process that talks to MLflow stopped or could not start ({error})."
            ) from None
        if "error" in answer:
            raise getattr(errors, answer["error"])(answer["message"])
        return answer["result"], answer["notices"]

    def _ask(
        self, main_uri: str, request: list[Any], patience: float, deadline: float | None
    ) -> Any:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                # Held until the answer, since a worker ends with its last reference.
                worker = self._send(
                    main_uri, lambda to: socket.send_fds(to, [b"c"], [theirs.fileno()])
                )
            ours.settimeout(patience)
            ours.sendall(json.dumps(request).encode() + b"\n")
            answer = _receive(ours, patience, deadline)
        worker.has_left |= answer == STARVED
        return answer

    def _send(self, main_uri: str, send: Callable[[socket.socket], object]) -> "_Process":
        """Returns the worker that got it."""
        worker = self._running(main_uri)
        try:
            send(worker.control)
        except BrokenPipeError:  # It was idle, and is leaving.
            worker.has_left = True
            worker = self._running(main_uri)
            send(worker.control)
        return worker

    def _running(self, main_uri: str) -> "_Process":
        if self._owner != os.getpid():  # A forked child gets a worker of its own, if it ever asks.
            self._lock, self._owner, self._worker = threading.Lock(), os.getpid(), None
        with self._lock:
            worker = self._worker
            if worker is None or worker.main_uri != main_uri or not worker.is_there():
                worker = self._worker = _Process(self._registry, main_uri)
            return worker


class _Process:
    """A worker process. It ends when this object is collected, its parent ends, or it is idle."""

    def __init__(self, registry: str, main_uri: str) -> None:
        self.main_uri, self.has_left = main_uri, False
        environment = {k: v for k, v in os.environ.items() if k not in _WITHHELD} | _ENVIRONMENT
        # URLs may hold passwords, and a command line is visible to every user of the machine.
        environment[SETTINGS] = json.dumps([registry, main_uri, os.getpid(), _IDLE_SECONDS])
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
                # Out of reach of Ctrl-C, so that `close` can still flush. In a session of its own,
                # Linux would give it a fair share of the CPU whatever its priority.
                process_group=0,
            )
        stop = weakref.finalize(self, _stop, self.process, self.control, os.getpid())
        # Runs that close at exit still need the worker, which ends by itself after this process.
        stop.atexit = False

    def is_there(self) -> bool:
        return not self.has_left and self.process.poll() is None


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
            control.shutdown(socket.SHUT_RDWR)  # Unlike close, this ends forked copies too.
    try:
        process.wait(2)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
