"""`Runs`, on a server."""

import base64
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import httpx

from tensorkeep import records
from tensorkeep.annotations import NOTE, Changes
from tensorkeep.backend.http import wire
from tensorkeep.backend.http.connection import Connection, HttpTopic, batched
from tensorkeep.backend.interface import Results, RunHandle, StartRequest
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.metrics.chunks import Chunk
from tensorkeep.refs import Target, parse_run
from tensorkeep.settings import without_secrets

if TYPE_CHECKING:
    from tensorkeep.metrics.series import Series

log = logging.getLogger("tensorkeep")


def writing(run: RunHandle) -> dict[str, Any]:
    """How a request names the run that it writes to."""
    return {"run": str(run.target), "attempt": run.token}


class HttpRuns(HttpTopic):
    def __init__(self, server: Connection, saved: set[str]) -> None:
        """`saved` gets the attempts that have saved a checkpoint."""
        super().__init__(server)
        self._saved = saved
        self._warned: set[str] = set()

    def find(self, target: Target | None) -> list[records.RunInfo]:
        return self.server.get("runs", list[records.RunInfo], target=target)

    def search(
        self, project: Target | None, where: str | None, sort: str | None
    ) -> list[records.RunInfo]:
        query = {"project": project and project.project, "where": where, "sort": sort}
        return self.server.get("runs/search", list[records.RunInfo], **query)

    def check_project(self, project: str) -> None:
        self.server.tell("GET", "project", query={"name": project})

    def name_of(self, key: str) -> Target | None:
        with suppress(NotFoundError):
            return parse_run(self.server.get("runs/name", str, id=key))
        return None

    def annotate(self, run: Target, changes: Changes) -> records.RunInfo:
        tags = {name: text for name, text in changes.items() if name != NOTE}
        body = {"run": str(run), "tags": tags}
        note = {"note": changes[NOTE] or ""} if NOTE in changes else {}
        return self.server.ask("PATCH", "runs", records.RunInfo, body=body | note)

    def rename(self, run: Target, new: Target) -> records.RunInfo:
        # With its id, a repeat finds the run under its new name.
        body = {"run": str(run), "id": self.find(run)[0].id, "name": str(new)}
        return self.server.ask("POST", "runs/rename", records.RunInfo, body=body)

    def attempts(self, run: Target) -> list[records.Attempt]:
        return self.server.get("attempts", list[records.Attempt], run=run)

    def series(self, run: Target, metric: str, abandoned: bool) -> "Series":
        import numpy as np

        from tensorkeep.metrics.series import Series

        def read(response: httpx.Response) -> Series:
            steps, values, times = np.frombuffer(bytearray(response.read()), "<i8").reshape(3, -1)
            return Series(steps, values.view("<f8"), times.view("<f8"))

        query = {"run": run, "metric": metric, "abandoned": bool(abandoned)}
        return self.server.call("GET", "series", read, query=query, accept=wire.BINARY)

    def results(self, run: Target) -> Results:
        return self.server.get("results", Results, run=run)

    def standings(self, project: Target | None, metric: str) -> dict[str, records.Standing]:
        query = {"project": project and project.project, "metric": metric}
        return self.server.get("runs/standings", dict[str, records.Standing], **query)

    def start(self, request: StartRequest) -> RunHandle:
        lent = request.mlflow_run
        body = {
            "attempt": request.token,
            "run": str(request.target),
            "resume": bool(request.resume),
            "numbered": None if request.numbered is None else sorted(request.numbered),
            "config": wire.encode(request.config, Any),
            "keep": wire.encode(request.keep and request.keep.to_dict(), Any),
            "signature": wire.encode(request.signature, Any),
            "environment": wire.encode(request.environment, Any),
            "mlflow_run": lent and (without_secrets(lent[0]), lent[1]),
            "tags": request.tags,
        }
        started = self.server.ask("POST", "runs", wire.Started, body=body)
        self._warn(started.warnings)
        return started.run

    def start_import(
        self, hold: str, run: Target, config: dict[Any, Any], created: float
    ) -> RunHandle:
        body = {"hold": hold, "run": str(run), "config": wire.encode(config, Any)}
        return self.server.ask("POST", "imports", RunHandle, body=body | {"created": created})

    def knows(self, run: RunHandle) -> bool:
        try:
            with suppress(ConflictError):
                self.server.tell("POST", "runs/owner", body=writing(run))
        except NotFoundError:
            return False
        return True

    def check_owner(self, run: RunHandle) -> None:
        self.server.tell("POST", "runs/owner", body=writing(run), retry=False)

    def heartbeat(self, run: RunHandle) -> None:
        body = writing(run)
        self._warn(self.server.ask("POST", "runs/heartbeat", list[str], body=body, retry=False))

    def log(self, run: RunHandle, chunks: Sequence[Chunk], *, retry: bool) -> None:
        for batch in batched(chunks, wire.MAX_CHUNKS):
            rows = [(*c.place, base64.b64encode(c.points).decode(), c.start) for c in batch]
            self.server.tell(
                "POST", "runs/points", body=writing(run) | {"chunks": rows}, retry=retry
            )

    def begin_segment(self, run: RunHandle, restored: records.Checkpoint | None) -> int:
        body = {"restored": restored and wire.encode(restored, records.Checkpoint)}
        return self.server.ask("POST", "runs/segments", int, body=writing(run) | body)

    def end(self, run: RunHandle, status: records.RunStatus) -> None:
        body = writing(run) | {"status": status, "saved": run.token in self._saved}
        self._warn(self.server.ask("POST", "runs/end", list[str], body=body))
        self._saved.discard(run.token)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
