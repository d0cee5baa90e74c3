"""The routes that change something: leases, watchers, claims and results."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from tensorkeep.errors import CorruptError, InvalidInputError, NotFoundError, TensorkeepError
from tensorkeep.maintenance import prune
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint
from tensorkeep.remote import wire
from tensorkeep.remote.access import Caller
from tensorkeep.remote.replies import as_json
from tensorkeep.store import tree

log = logging.getLogger("tensorkeep")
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
def record(caller: Caller, body: Result) -> Checkpoint:
    """Add to the checkpoint's evaluation of that name; with `error`, as a failure."""
    caller.check_evaluates()
    ref, metrics = caller.ref(body.ref), as_floats(body.metrics)
    try:
        details = dict(wire.decode(body.details, Any))
        tree.encode(details)
    except (CorruptError, InvalidInputError, RecursionError, TypeError, ValueError):
        raise InvalidInputError(
            f"`details` must be an object of plain JSON, at most {tree.MAX_DEPTH} levels deep."
        ) from None
    checkpoint = caller.direct.record(ref, metrics, body.name, details, body.error)
    caller.direct.mirror.wake()
    return checkpoint


@router.put("/leases/{hold}")
@as_json
def lease(caller: Caller, hold: Hold, body: Lease) -> Checkpoint:
    """Resolve a reference, and keep its checkpoint while the hold lasts."""
    return caller.direct.lease(caller.hold(hold), caller.ref(body.ref), caller.holder(body.holder))


@router.put("/watchers/{hold}", status_code=204)
def watch(caller: Caller, hold: Hold, body: Watch) -> None:
    """While the hold lasts, keep the run's checkpoints until they have that evaluation."""
    caller.check_evaluates()
    caller.direct.watch(caller.hold(hold), caller.run(body.run), body.name)


@router.put("/claims/{hold}")
@as_json
def claim(caller: Caller, hold: Hold, body: Watch) -> wire.Claim:
    """Take the oldest checkpoint that lacks that evaluation and that nobody else is scoring."""
    caller.check_evaluates()
    direct, run = caller.direct, caller.run(body.run)
    checkpoint, finished = direct.claim(caller.hold(hold), run, body.name)
    if checkpoint or finished:
        # What was spared for a score goes now: no later save may come to apply the run's policy.
        try:
            prune.routine(direct.vault, run, direct.mirror.registered)
        except TensorkeepError as error:
            log.warning("%s was not pruned: %s", run, error)
    return wire.Claim(checkpoint, finished)


@router.patch("/holds/{hold}", status_code=204)
def renew(caller: Caller, hold: Hold) -> None:
    """Extend a lease, a watcher or a claim. Each lasts 60 s by default."""
    if not caller.direct.renew(caller.hold(hold)):
        raise NotFoundError(f"This token has no hold {hold}; it may have lapsed. Take it again.")


@router.delete("/holds/{hold}", status_code=204)
def release(caller: Caller, hold: Hold) -> None:
    """End a lease, a watcher or a claim."""
    caller.direct.release(caller.hold(hold))
