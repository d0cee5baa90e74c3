"""The routes that change something: leases, watchers, claims and results."""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from tensorkeep.backend.http import wire
from tensorkeep.errors import NotFoundError
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint
from tensorkeep.server.access import Caller, Evaluator
from tensorkeep.server.replies import as_json, decoded

router = APIRouter(prefix="/v1", tags=["Evaluate"])

Hold = Annotated[
    str,
    Path(
        pattern=r"^[\w-]{1,64}$",
        description="An id that the client makes up, so that a request is safe to repeat.",
    ),
]
Name = Annotated[str, Field(min_length=1, max_length=500)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Lease(Body):
    ref: str
    holder: Name = "a client"


class Watch(Body):
    run: str
    name: Name = Field(description="The name of the evaluation.")


class Result(Body):
    ref: str
    metrics: dict[str, float] = {}
    name: Name = "record"
    details: dict[str, Any] = {}
    error: Annotated[str, Field(min_length=1)] | None = None


@router.post("/evaluations")
@as_json
def record(caller: Evaluator, body: Result) -> Checkpoint:
    """Add to the checkpoint's evaluation of that name; with `error`, as a failure."""
    ref, metrics = caller.ref(body.ref), as_floats(body.metrics)
    details = decoded(body.details, dict[str, Any], "`details`")
    return caller.backend.checkpoints.record(ref, metrics, body.name, details, body.error)


@router.put("/leases/{hold}")
@as_json
def lease(caller: Caller, hold: Hold, body: Lease) -> Checkpoint:
    """Resolve a reference, and keep its checkpoint while the hold lasts."""
    return caller.backend.holds.lease(
        caller.hold(hold), caller.ref(body.ref), caller.holder(body.holder)
    )


@router.put("/watchers/{hold}", status_code=204)
def watch(caller: Evaluator, hold: Hold, body: Watch) -> None:
    """While the hold lasts, keep the run's checkpoints until they have that evaluation."""
    caller.backend.holds.watch(caller.hold(hold), caller.run(body.run), body.name)


@router.put("/claims/{hold}")
@as_json
def claim(caller: Evaluator, hold: Hold, body: Watch) -> wire.Claim:
    """Take the oldest checkpoint that lacks that evaluation and that nobody else is scoring."""
    run = caller.run(body.run)
    return wire.Claim(*caller.backend.holds.claim(caller.hold(hold), run, body.name))


@router.patch("/holds/{hold}", status_code=204)
def renew(caller: Caller, hold: Hold) -> None:
    """Extend a lease, a watcher or a claim. Each lasts 60 s by default."""
    if not caller.backend.holds.renew(caller.hold(hold)):
        raise NotFoundError(f"This token has no hold {hold}; it may have lapsed. Take it again.")


@router.delete("/holds/{hold}", status_code=204)
def release(caller: Caller, hold: Hold) -> None:
    """End a lease, a watcher or a claim. After a claim's result, the run's policy is applied."""
    caller.backend.holds.release(caller.hold(hold))
