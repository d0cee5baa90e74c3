"""The process that talks to MLflow, so that training neither imports it nor waits for it.

It answers whether MLflow is reachable before it has imported MLflow, which takes seconds.
"""

import contextlib
import json
import os
import select
import socket
import ssl
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tensorkeep import errors
from tensorkeep.tracking import names
from tensorkeep.tracking.link import PULSE, SETTINGS

if TYPE_CHECKING:
    from tensorkeep.tracking.service import Service

_PROBE_SECONDS = 10
_PULSE_SECONDS = 0.5
_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 16
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}


def probe(uri: str) -> None:
    """Raise UnavailableError if nothing answers at a tracking URI's address."""
    try:
        parts = urlsplit(uri)
        if parts.scheme in ("http", "https"):
            address = parts.netloc.rpartition("@")[2] + parts.path.rstrip("/")
            urllib.request.urlopen(
                f"{parts.scheme}://{address}/health", None, _PROBE_SECONDS
            ).close()
        elif parts.hostname and (port := _DATABASE_PORTS.get(parts.scheme.partition("+")[0])):
            socket.create_connection((parts.hostname, parts.port or port), _PROBE_SECONDS).close()
    except ValueError:
        return  # Not an address that this can judge. MLflow says what is wrong with it.
    except OSError as error:
        cause = getattr(error, "reason", error)
        # A demand for credentials or a certificate is a sign of life; a gateway's excuse is not.
        answered = isinstance(error, urllib.error.HTTPError) and error.code not in (502, 503, 504)
        if not answered and not isinstance(cause, ssl.SSLError):
            raise errors.UnavailableError(
                f"MLflow at {names.shown(uri)} cannot be reached ({cause}). Is it running?"
            ) from None


class Worker:
    def __init__(self, registry: str, home: str) -> None:
        self._registry, self._home = registry, home
        self._woken = threading.Event()
        self._loading = threading.Lock()
        self._service: Service | None = None

    def serve(self, control: socket.socket, parent: int) -> None:
        threading.Thread(target=self._mirror, daemon=True).start()
        # The parent's forked children hold its end too, so the end of the stream is not enough.
        while os.getppid() == parent:
            if select.select([control], [], [], 0.5)[0]:
                data, channels, _, _ = socket.recv_fds(control, 1, 1)
                if not data:
                    return
                if channels:
                    threading.Thread(target=self._answer, args=channels, daemon=True).start()
                else:
                    self._woken.set()

    def stop(self) -> None:
        if self._service:
            self._service.release_locks()

    def _loaded(self) -> "Service":
        with self._loading:
            if self._service is None:
                from tensorkeep.tracking.service import Service

                self._service = Service(self._registry, self._home)
            return self._service

    def _mirror(self) -> None:
        pause = _PAUSE_SECONDS
        while self._woken.wait():
            self._woken.clear()
            try:
                self._loaded().sweep()
                pause = _PAUSE_SECONDS
            except Exception:  # Whoever waits for the backlog meets the same error, and reports it.
                self._woken.set()
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)

    def _answer(self, descriptor: int) -> None:
        # An OSError here means that the caller has stopped waiting.
        with contextlib.suppress(OSError, ValueError), socket.socket(fileno=descriptor) as channel:
            with channel.makefile("rb") as lines:
                name, uri, *arguments = json.loads(lines.readline())
            try:
                answer = {"result": self._watched(channel, name, uri, arguments)}
            except Exception as error:
                answer = self._explained(error, uri)
            channel.sendall(json.dumps(answer).encode() + b"\n")

    def _watched(self, channel: socket.socket, name: str, uri: str, arguments: list[Any]) -> Any:
        """Make the call on another thread, and keep telling the caller that MLflow is there."""
        result: Future[Any] = Future()

        def work() -> None:
            try:
                result.set_result(getattr(self._loaded(), name)(uri, *arguments))
            except Exception as error:
                result.set_exception(error)

        probe(uri)
        channel.sendall(PULSE)
        threading.Thread(target=work, daemon=True).start()
        while not wait([result], _PULSE_SECONDS).done:
            probe(uri)
            channel.sendall(PULSE)
        return result.result()

    def _explained(self, error: Exception, uri: str) -> dict[str, str]:
        kinds = (
            kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__
        )
        kind = next(kinds, None)
        message = str(error) if kind else names.failure(uri, error)
        return {
            "error": kind or "UnavailableError",
            "message": names.shown(message, uri, self._home, self._registry),
        }


def main() -> None:
    registry, home, parent = json.loads(os.environ.pop(SETTINGS))
    # MLflow's own code falls back on the default URI in places, and would make ./mlflow.db.
    os.environ["MLFLOW_TRACKING_URI"] = home
    worker = Worker(registry, home)
    try:
        worker.serve(socket.socket(fileno=0), parent)
    finally:
        try:
            worker.stop()
        finally:
            os._exit(0)  # Whatever is half sent is sent again, so no thread is waited for.


if __name__ == "__main__":
    main()
