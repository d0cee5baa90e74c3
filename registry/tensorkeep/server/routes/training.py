"""The routes of a run that is being written to: its start, its metrics and its end."""

import base64
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from tensorkeep import annotations, configs, records
from tensorkeep.backend.http import wire
from tensorkeep.backend.interface import RunHandle, StartRequest
from tensorkeep.catalog import points, runs
from tensorkeep.errors import InvalidInputError
from tensorkeep.metrics.chunks import POINT, Chunk
from tensorkeep.refs import Target, check_metric_name, check_step
from tensorkeep.retention.policy import from_rules
from tensorkeep.server.access import Access, Caller, Trainer
from tensorkeep.server.replies import as_json, decoded
from tensorkeep.server.routes.changes import Body
from tensorkeep.settings import without_secrets

router = APIRouter(prefix="/v1", tags=["Train"])

Id = Annotated[str, Field(pattern=r"^[\w-]{16,64}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seconds = Annotated[float, Field(ge=-1e10, le=1e11)]


class Start(Body):
    attempt: Id = Field(description="A secret that the client makes up. It names this start.")
    run: str
    resume: bool = False
    numbered: list[str] | None = Field(None, description="Start NAME_N, but as none of these.")
    config: dict[str, Any] | None = None
    keep: dict[str, Any] | None = None
    signature: dict[str, Any] | None = None
    environment: dict[str, Any] = Field(default_factory=dict)
    mlflow_run: tuple[str, str] | None = Field(None, description="A tracking URI and a run's id.")
    tags: dict[str, str | None] = Field(default_factory=dict)


class Import(Body):
    hold: Id
    run: str
    config: dict[str, Any] = Field(default_factory=dict)
    created: Seconds


class Writing(Body):
    run: str
    attempt: str = Field("", description="As it was given to the start; empty for an import.")

    def handle(self, caller: Access) -> RunHandle:
        return caller.writing(self.run, self.attempt)


class Points(Writing):
    chunks: list[tuple[str, int, Count, str, Count]] = Field(
        max_length=wire.MAX_CHUNKS,
        description="A metric, a segment, the chunk's number in it, points in base64 "
        "(little-endian int64 step, float64 value and float64 time), and how many points of the "
        "chunk come before them.",
    )


class Segment(Writing):
    restored: dict[str, Any] | None = Field(None, description="The checkpoint that was restored.")


class End(Writing):
    status: records.RunStatus
    saved: bool = Field(False, description="Whether the attempt has saved a checkpoint.")


def _mapping(data: dict[str, Any]) -> dict[Any, Any]:
    return configs.plain(decoded(data, dict[Any, Any]))


@router.post("/runs")
@as_json
def start(caller: Trainer, body: Start) -> wire.Started:
    """Start a run, or with `resume` take it over."""
    target, backend = caller.run(body.run), caller.backend
    if backend.repo.query(lambda tx: runs.of_attempt(tx, body.attempt)) is not None:
        caller.writing(body.run, body.attempt)
    lent, warnings = None, []
    if body.mlflow_run and (own := backend.mirror.settings.uri):
        # The server writes to MLflow under its own account, so no client may choose where.
        if caller.token.project is None and body.mlflow_run[0] == without_secrets(own):
            lent = own, body.mlflow_run[1]
        else:
            warnings.append(
                "The active MLflow run is not used: the server mirrors this run to a new one in "
                "its own MLflow. It continues a caller's run only there, and only for a token "
                "made without --project."
            )
    request = StartRequest(
        token=body.attempt,
        target=target,
        resume=body.resume,
        numbered=None if body.numbered is None else frozenset(body.numbered),
        config=None if body.config is None else _mapping(body.config),
        keep=None if body.keep is None else from_rules(_mapping(body.keep)),
        signature=None if body.signature is None else _mapping(body.signature),
        environment=_mapping(body.environment),
        mlflow_run=lent,
        tags=annotations.changes(body.tags),
    )
    return wire.Started(backend.runs.start(request), warnings)


@router.post("/imports")
@as_json
def start_import(caller: Trainer, body: Import) -> RunHandle:
    """Find a run or create it as finished, and keep other imports out while the hold lasts."""
    run, config = caller.run(body.run), _mapping(body.config)
    return caller.backend.runs.start_import(caller.hold(body.hold), run, config, body.created)


@router.get("/imports")
@as_json
def imported(caller: Caller, target: str) -> wire.Imported:
    """By the name of each run: the checkpoints that came from files, and their origins."""
    return caller.backend.checkpoints.imported(caller.target(target) or Target(""))


@router.post("/runs/owner", status_code=204)
def check_owner(caller: Trainer, body: Writing) -> None:
    """409 if a later attempt has taken the run over."""
    caller.backend.runs.check_owner(body.handle(caller))


@router.post("/runs/heartbeat")
@as_json
def heartbeat(caller: Trainer, body: Writing) -> list[str]:
    """Keep the run from counting as lost. The reply has the warnings of its pruning."""
    run = body.handle(caller)
    if run.token:
        caller.backend.runs.heartbeat(run)
    return caller.backend.pruning.warnings(run.token)


def _chunk(metric: str, segment: int, number: int, text: str, start: int) -> Chunk:
    try:
        packed = base64.b64decode(text, validate=True)
    except ValueError:
        packed = b""
    whole = packed and len(packed) % POINT.size == 0
    if not (whole and all(0 <= time < 1e11 for *_, time in POINT.iter_unpack(packed))):
        raise InvalidInputError(f"The points of {metric!r:.80} are malformed. See /docs.")
    return Chunk(check_metric_name(metric), segment, number, packed, start)


@router.post("/runs/points", status_code=204)
def log(caller: Trainer, body: Points) -> None:
    """Store logged points. Those that are stored already are passed over."""
    run, chunks = body.handle(caller), [_chunk(*each) for each in body.chunks]
    own = caller.backend.repo.query(lambda tx: points.segment_ids(tx, run.id))
    if any(chunk.segment not in own for chunk in chunks):
        raise InvalidInputError(f"A chunk names a segment that is not one of {run.target}.")
    caller.backend.runs.log(run, chunks, retry=False)


@router.post("/runs/segments")
@as_json
def begin_segment(caller: Trainer, body: Segment) -> int:
    """Begin a segment, whose points replace those that were logged after `restored`."""
    restored = None if body.restored is None else decoded(body.restored, records.Checkpoint)
    if restored:
        check_step(restored.step)
    return caller.backend.runs.begin_segment(body.handle(caller), restored)


@router.post("/runs/end")
@as_json
def end(caller: Trainer, body: End) -> list[str]:
    """Wait for the run's pruning and set its status. The reply has that pruning's warnings."""
    if body.status in ("running", "lost"):
        raise InvalidInputError(f"A run cannot end as {body.status}.")
    run, pruning = body.handle(caller), caller.backend.pruning
    if body.saved and run.token:
        # The server that took the last save may have been stopped before it pruned.
        pruning.after_save(run.id, run.token, new=False)
    warnings = pruning.warnings(run.token)
    caller.backend.runs.end(run, body.status)
    return warnings
