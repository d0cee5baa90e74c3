"""The routes that decide what is kept: policies, pruning, pins, the trash and promotion."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from pydantic import Field

from tensorkeep import records
from tensorkeep.backend.http import wire
from tensorkeep.backend.local import references
from tensorkeep.errors import NotFoundError
from tensorkeep.maintenance import removal
from tensorkeep.refs import parse_target
from tensorkeep.retention.policy import Keep, from_rules
from tensorkeep.server.access import Caller, Manager, Trainer
from tensorkeep.server.replies import Ref, as_json, decoded
from tensorkeep.server.routes.changes import Body
from tensorkeep.server.routes.training import Id

router = APIRouter(prefix="/v1", tags=["Manage"])


class Named(Body):
    ref: str = Field(description="Use `@id:` if the request may be repeated: the others can move.")


class Pin(Named):
    pinned: bool = True


class Promotion(Named):
    name: str
    alias: str | None = None
    once: Id | None = Field(None, description="A repeat with the same text makes no new version.")
    key: str | None = Field(None, description="The entry that holds the weights.")
    model: str | None = Field(None, description="`pkg.mod:function`, which MLflow's load calls.")


class Policy(Body):
    target: str = Field(description="A run, or `project/`.")
    keep: dict[str, Any] | None = Field(description="The rules; null clears the policy.")


class ConfirmedPolicy(Policy):
    expected: str | None = Field(
        None,
        description="The SHA-256, in hex, of the previewed changes: `remove ID` for each "
        "checkpoint or attachment that goes and `slim ID` for each that is slimmed, sorted and "
        "joined by newlines.",
    )


class Pruning(Body):
    target: str | None = None
    keep: dict[str, Any] | None = Field(None, description="Rules in place of the stored ones.")
    dry_run: bool = False


class Sync(Body):
    forget: bool = False


def _keep(rules: dict[str, Any] | None) -> Keep | None:
    return None if rules is None else from_rules(decoded(rules, dict[str, Any]))


@router.put("/policies", status_code=204)
def set_policy(caller: Trainer, body: Policy) -> None:
    """Store a policy. A project's needs a `manage` token."""
    target = caller.own(parse_target(body.target))
    if target.run is None:
        caller.check("manage")
    caller.backend.retention.set_policy(target, _keep(body.keep))


@router.post("/policies/preview")
@as_json
def preview_policy(caller: Caller, body: Policy) -> records.Plan:
    """What applying a policy, or clearing one, would do. Any token may ask."""
    target = caller.own(parse_target(body.target))
    return caller.backend.retention.preview_policy(target, _keep(body.keep))


@router.post("/policies/apply")
@as_json
def apply_policy(caller: Manager, body: ConfirmedPolicy) -> records.Plan:
    """Store a policy and prune by it. If that is not the `expected` plan: 409, and no change."""
    target = caller.own(parse_target(body.target))
    return caller.backend.retention.apply_policy(target, _keep(body.keep), body.expected)


@router.post("/prune")
@as_json
def prune(caller: Caller, body: Pruning) -> records.Plan:
    """Move what the policies do not keep to the trash. Any token may ask for a dry run."""
    if not body.dry_run:
        caller.check("manage")
    target = caller.target(body.target)
    return caller.backend.retention.prune(target, _keep(body.keep), body.dry_run)


@router.put("/pins")
@as_json
def set_pinned(caller: Manager, body: Pin) -> records.Checkpoint:
    """Pin a checkpoint, or unpin it."""
    return caller.backend.retention.set_pinned(caller.ref(body.ref), body.pinned)


@router.post("/trash")
@as_json
def remove(caller: Manager, body: Named) -> records.Checkpoint:
    """Move a checkpoint to the trash."""
    return caller.backend.retention.remove(caller.ref(body.ref))


@router.get("/undelete")
@as_json
def undeletable(caller: Caller, ref: Ref) -> records.Checkpoint:
    """What undeleting this reference would bring back."""
    repo = caller.backend.repo
    reference = references.parse(repo, caller.backend.mirror, caller.ref(ref))
    return repo.query(
        lambda tx: removal.held_in_trash(tx, references.in_trash(tx, reference)).checkpoint
    )


@router.post("/undelete")
@as_json
def undelete(caller: Manager, body: Named) -> records.Checkpoint:
    """Take a checkpoint back from the trash. One that is not there is left as it is."""
    with suppress(NotFoundError):
        return caller.backend.retention.undelete(caller.ref(body.ref))
    caller.backend.repo.catch_up()
    return caller.backend.checkpoints.get(caller.ref(body.ref))


@router.post("/versions")
@as_json
def promote(caller: Manager, body: Promotion) -> records.ModelVersion:
    """Make a checkpoint a version in MLflow's Model Registry."""
    ref = caller.ref(body.ref)
    caller.check_model(body.name, body.alias)
    options = body.alias, body.once, body.key, body.model
    return caller.backend.checkpoints.promote(ref, body.name, *options)


@router.get("/versions")
@as_json
def version(caller: Caller, ref: Ref) -> wire.Version:
    """The checkpoint that a `models:/` name points at, and the key that it was promoted with."""
    found, key = caller.with_key(ref, None)
    return wire.Version(caller.backend.checkpoints.get(found).ref, key)


@router.post("/sync")
@as_json
def sync(caller: Manager, body: Sync) -> records.SyncReport:
    """Send MLflow what it has not heard. It needs a token that is not limited to a project."""
    caller.check_whole_registry()
    return caller.backend.upkeep.sync(body.forget)
