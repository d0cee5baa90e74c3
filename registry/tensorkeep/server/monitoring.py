"""What the server tells Prometheus."""

import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkeep.records import Status


class Meters:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self._requests = Counter(
            "tensorkeep_requests", "Requests answered.", ["route", "status"], registry=own
        )
        self._seconds = Histogram(
            "tensorkeep_request_seconds", "Time to the last byte.", ["route"], registry=own
        )
        self._sent = Counter("tensorkeep_sent_bytes", "Bytes of replies.", ["route"], registry=own)
        self._received = Counter(
            "tensorkeep_received_bytes", "Bytes of requests.", ["route"], registry=own
        )
        self._backlog = Gauge("tensorkeep_mlflow_backlog", "What MLflow is owed.", registry=own)
        self._passed = Gauge(
            "tensorkeep_last_pass_timestamp_seconds", "The scheduler's last pass.", registry=own
        )
        self._failures = Gauge(
            "tensorkeep_last_pass_failures", "What failed or was damaged in it.", registry=own
        )

    def report(self, status: Status) -> bytes:
        self._backlog.set(status.mlflow_backlog)
        if status.last_pass:
            self._passed.set(status.last_pass.finished.timestamp())
            self._failures.set(len(status.last_pass.failures))
        return generate_latest(self._registry)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def metered(scope: Scope, receive: Receive, send: Send) -> None:
            started, status = time.monotonic(), 500

            def route() -> str:
                # The template, never the path: a caller must not be able to make up labels.
                return str(getattr(scope.get("route"), "path", "none"))

            async def counting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                self._sent.labels(route()).inc(len(message.get("body", b"")))
                await send(message)

            async def counted() -> Message:
                message = await receive()
                self._received.labels(route()).inc(len(message.get("body", b"")))
                return message

            try:
                await app(scope, counted, counting)
            finally:
                self._requests.labels(route(), status).inc()
                self._seconds.labels(route()).observe(time.monotonic() - started)

        return metered
