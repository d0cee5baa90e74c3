"""The process that talks to MLflow, so that training neither imports it nor waits for it.

It answers whether MLflow is reachable before it has imported MLflow, which takes seconds.

The main thread sends in the background, at a low priority, which on Linux is that thread's alone.
Calls are answered at the normal one, since someone waits for them.
"""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from tensorkeep import errors
from tensorkeep.tracking import names
from tensorkeep.tracking.probe import probe
from tensorkeep.tracking.worker_client import PULSE, SETTINGS, STARVED

if TYPE_CHECKING:
    from tensorkeep.tracking.worker_service import WorkerService

_PULSE_SECONDS = 0.5
_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 16
_NICENESS = 10
_STARVED_SECONDS, _STARVED_SHARE = 2, 0.3


class _StarvedError(Exception):
    """A call waits for an import that gets too little of the CPU. A priority cannot be raised."""


class Worker:
    """Sends the outbox on one thread, and answers each call on a thread of its own."""

    def __init__(self, registry: str, main_uri: str) -> None:
        self._registry, self._main_uri = registry, main_uri
        self._woken = threading.Event()
        self._sweeping = False
        self._calls: list[threading.Thread] = []
        self._loading = threading.Lock()
        self._imported = threading.Event()
        self._service: WorkerService | None = None

    def serve(self, control: socket.socket, parent: int, idle_seconds: float) -> None:
        """Take wake-ups and calls until the parent closes the socket, ends, or long has none."""
        active, leaving = time.monotonic(), False
        # The parent's forked children may keep the socket open, so watch the parent itself too.
        while os.getppid() == parent:
            if select.select([control], [], [], 0.5)[0]:
                data, channels, _, _ = socket.recv_fds(control, 1, 1)
                if channels:
                    call = threading.Thread(target=self._answer, args=channels, daemon=True)
                    call.start()
                    self._calls.append(call)
                elif data:
                    self._woken.set()
                elif leaving and self._is_busy():
                    time.sleep(0.5)
                else:
                    return
            self._calls = [each for each in self._calls if each.is_alive()]
            if self._is_busy():
                active = time.monotonic()
            elif not leaving and time.monotonic() - active > idle_seconds:
                # What has been sent can still be read. For the rest the parent starts another.
                control.shutdown(socket.SHUT_RD)
                leaving = True

    def _is_busy(self) -> bool:
        return self._woken.is_set() or self._sweeping or any(c.is_alive() for c in self._calls)

    def stop(self) -> None:
        if self._service:
            self._service.release_locks()

    def _loaded(self) -> "WorkerService":
        with self._loading:
            if self._service is None:
                from tensorkeep.tracking.worker_service import WorkerService

                self._imported.set()
                self._service = WorkerService(self._registry, self._main_uri)
            return self._service

    def send_when_woken(self) -> None:
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
        pause = _PAUSE_SECONDS
        while self._woken.wait():
            for call in () if self._service else self._calls:
                call.join()  # So that the import is done at its priority.
            self._sweeping = True
            self._woken.clear()
            try:
                self._loaded().sweep()
                pause = _PAUSE_SECONDS
            except Exception:  # Whoever waits for the backlog meets the same error, and reports it.
                self._woken.set()
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
            self._sweeping = False

    def _answer(self, descriptor: int) -> None:
        # An OSError here means that the caller has stopped waiting.
        with contextlib.suppress(OSError, ValueError), socket.socket(fileno=descriptor) as channel:
            with channel.makefile("rb") as lines:
                name, uri, *arguments = json.loads(lines.readline())
            try:
                answer = {"result": self._call_with_pulses(channel, name, uri, arguments)}
                answer["notices"] = self._loaded().notices()
            except _StarvedError:
                answer = STARVED
            except Exception as error:
                answer = self._explained(error, uri)
            channel.sendall(json.dumps(answer).encode() + b"\n")

    def _call_with_pulses(
        self, channel: socket.socket, name: str, uri: str, arguments: list[Any]
    ) -> Any:
        """Make the call on another thread, and keep telling the caller that MLflow is there."""
        result: Future[Any] = Future()

        def work() -> None:
            try:
                result.set_result(getattr(self._loaded(), name)(uri, *arguments))
            except Exception as error:
                result.set_exception(error)

        probe(uri)
        channel.sendall(PULSE)
        began, used = time.monotonic(), time.process_time()
        while self._sweeping and not self._imported.wait(_PULSE_SECONDS):
            probe(uri)
            channel.sendall(PULSE)
            waited = time.monotonic() - began
            if waited > _STARVED_SECONDS and time.process_time() - used < waited * _STARVED_SHARE:
                raise _StarvedError
        threading.Thread(target=work, daemon=True).start()
        while not wait([result], _PULSE_SECONDS).done:
            probe(uri)
            channel.sendall(PULSE)
        return result.result()

    def _explained(self, error: Exception, uri: str) -> dict[str, str]:
        """The reply for an error: the name of its class in `errors`, and a message for users."""
        kinds = (each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        kind = next(kinds, None)
        message = str(error) if kind else names.failure(uri, error)
        return {
            "error": (kind or errors.UnavailableError).__name__,
            "message": names.shown(message, uri, self._main_uri, self._registry),
        }


def main() -> None:
    registry, main_uri, parent, idle_seconds = json.loads(os.environ.pop(SETTINGS))
    # MLflow's own code falls back on the default URI in places, and would make ./mlflow.db.
    os.environ["MLFLOW_TRACKING_URI"] = main_uri
    worker = Worker(registry, main_uri)
    # A library that asks the terminal for a password must fail, and not stop the process.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)

    def serve() -> None:
        try:
            worker.serve(socket.socket(fileno=0), parent, idle_seconds)
        finally:
            try:
                worker.stop()
            finally:
                os._exit(0)  # Whatever is half sent is sent again, so no thread is waited for.

    threading.Thread(target=serve).start()
    worker.send_when_woken()


if __name__ == "__main__":
    main()
