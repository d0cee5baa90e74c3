"""The routes that describe runs and checkpoints."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from tensorkeep import records
from tensorkeep.backend.http import wire
from tensorkeep.refs import parse_target
from tensorkeep.server.access import Caller
from tensorkeep.server.replies import Ref, as_json, reply

router = APIRouter(prefix="/v1", tags=["Look"])

Run = Annotated[str, Query(description="`name` or `project/name`.")]
Within = Annotated[
    str | None, Query(description="A run, or `project/`. By default all that the token reaches.")
]


@dataclass(frozen=True)
class Series:
    steps: list[int]
    values: list[float]
    times: list[float]


@router.get("/runs")
@as_json
def runs(caller: Caller, target: Within = None) -> list[records.RunInfo]:
    """Oldest first. Secrets in their configs are hidden."""
    return caller.backend.runs.find(caller.target(target))


@router.get("/attempts")
@as_json
def attempts(caller: Caller, run: Run) -> list[records.Attempt]:
    """Each start and resumption of a run."""
    return caller.backend.runs.attempts(caller.run(run))


@router.get("/checkpoints")
@as_json
def checkpoints(caller: Caller, run: Run) -> list[records.Checkpoint]:
    """Of a run, or with `project/` of each of its runs. Oldest first, without the trash."""
    return caller.backend.checkpoints.find(caller.own(parse_target(run)))


@router.get("/checkpoint")
@as_json
def checkpoint(caller: Caller, ref: Ref) -> records.Checkpoint:
    """What a reference names now."""
    return caller.backend.checkpoints.get(caller.ref(ref))


@router.get("/series", response_model=Series)
def series(
    caller: Caller, request: Request, run: Run, metric: str, abandoned: bool = False
) -> Response:
    """One metric. With `Accept: application/octet-stream`, its three arrays end to end, as
    little-endian int64, float64 and float64."""
    found = caller.backend.runs.series(caller.run(run), metric, abandoned)
    arrays: tuple[np.ndarray, ...] = found.steps, found.values, found.times
    if request.headers.get("Accept") == wire.BINARY:
        packed = b"".join(array.tobytes() for array in arrays)
        return Response(packed, headers={"Vary": "Accept"}, media_type=wire.BINARY)
    return reply(Series(*(array.tolist() for array in arrays)), Series, headers={"Vary": "Accept"})


@router.get("/attachments")
@as_json
def attachments(caller: Caller, target: Within = None) -> list[records.Attachment]:
    """The files that were stored with runs."""
    return caller.backend.checkpoints.attachments(caller.target(target))


@router.get("/evaluations")
@as_json
def evaluations(caller: Caller, ref: Ref) -> list[records.Evaluation]:
    """The results that were recorded on a checkpoint."""
    return caller.backend.checkpoints.evaluations(caller.ref(ref))


@router.get("/children")
@as_json
def children(caller: Caller, ref: Ref) -> list[records.Checkpoint]:
    """The checkpoints that were restored or averaged from one, as far as the token reaches."""
    found = caller.backend.checkpoints.children(caller.ref(ref))
    return [each for each in found if caller.token.project in (None, each.project)]


@router.get("/models")
@as_json
def models(caller: Caller, target: Within = None) -> list[records.RegisteredVersion]:
    """The versions in MLflow's Model Registry, as it last described them."""
    return caller.backend.checkpoints.versions(caller.target(target), refresh=False)


@router.post("/models/refresh")
@as_json
def refresh_models(caller: Caller, target: Within = None) -> list[records.RegisteredVersion]:
    """The same, after asking MLflow again."""
    return caller.backend.checkpoints.versions(caller.target(target), refresh=True)


@router.get("/policies")
@as_json
def policies(caller: Caller, target: Within = None) -> dict[str, dict[str, Any]]:
    """The rules of each stored policy, by `project/run` or `project/`."""
    return caller.backend.retention.policies(caller.target(target))


@router.get("/plan")
@as_json
def plan(caller: Caller, target: Within = None) -> records.Plan:
    """Why each checkpoint is kept, and what the next pruning would remove."""
    return caller.backend.retention.explain(caller.target(target))


@router.get("/trash")
@as_json
def trash(caller: Caller, target: Within = None) -> list[records.Trashed]:
    """What can still be undeleted."""
    return caller.backend.retention.trash(caller.target(target))


@router.get("/audit")
@as_json
def audit(
    caller: Caller, target: Within = None, limit: Annotated[int, Query(ge=0, lt=2**63)] = 1000
) -> list[records.Event]:
    """The last removals, slimmings, pins and policy changes, oldest first."""
    return caller.backend.retention.audit(caller.target(target), limit)


@router.get("/usage")
@as_json
def usage(caller: Caller) -> list[records.Usage]:
    """The total first, then each project followed by its runs."""
    return caller.usage()


@router.get("/status")
@as_json
def status(caller: Caller) -> records.Status:
    """The state of maintenance. A project's token learns only which of its runs are not pruned."""
    return caller.status()


@router.get("/permissions")
@as_json
def permissions(caller: Caller) -> records.Permissions:
    """The scope and the project of the token that asks."""
    return caller.permissions
