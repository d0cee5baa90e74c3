"""The routes of `copy`, out of this registry and into it. The bytes go as in a load and a save."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from tensorkeep import configs, portable
from tensorkeep.backend.local.copy_checks import check_checkpoint
from tensorkeep.catalog import checkpoints, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError
from tensorkeep.portable import PortableCheckpoint, PortableChunk, PortableRun
from tensorkeep.refs import parse_run
from tensorkeep.repository import uploads
from tensorkeep.server.access import Access, Caller, Manager, Trainer
from tensorkeep.server.replies import as_json, decoded
from tensorkeep.server.routes.changes import Body
from tensorkeep.server.routes.runs import OfRun
from tensorkeep.server.routes.saves import JobId, checked_manifest
from tensorkeep.store.draft import JobExpiredError

router = APIRouter(prefix="/v1/copies", tags=["Copy"])

Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,500}$")]


class ChunkNames(OfRun):
    names: list[tuple[Text, Text, Annotated[int, Field(ge=0, lt=2**31)]]] = Field(
        max_length=portable.MAX_CHUNKS, description="A metric, a segment's key, and a number."
    )


class Chunks(OfRun):
    chunks: list[dict[str, Any]] = Field(max_length=portable.MAX_CHUNKS)


class Ids(Body):
    ids: list[JobId]


class Traces(OfRun):
    ids: list[Text] = Field(description="The keys of its attempts, and its checkpoints' ids.")


class Spared(OfRun):
    spared: list[JobId]


class Copied(OfRun):
    record: dict[str, Any] = Field(description="As the source's inventory has it.")

    def as_run(self) -> PortableRun:
        return decoded(self.record, PortableRun)

    def as_checkpoint(self, caller: Access) -> PortableCheckpoint:
        check_checkpoint(copy := decoded(self.record, PortableCheckpoint))
        if copy.pinned:
            caller.check("manage")
        return copy


class CopiedRun(Copied):
    source: Text = Field(description="Where it comes from, for the audit log.")
    related: bool = Field(False, description="Whether the two runs share a checkpoint.")


class CopiedCheckpoint(Copied):
    jobs: list[JobId] = Field(min_length=1)
    packs: list[str]
    manifest: str


class CopiedPolicy(Body):
    project: str
    keep: dict[str, Any]


@router.get("/terms")
@as_json
def terms(caller: Caller) -> portable.Terms:
    """Which registry this is, and what the token lets a copy do."""
    place = caller.backend.copies.terms().place
    return portable.Terms(place, caller.token.hide_secrets, caller.may("manage"))


@router.post("/locate")
@as_json
def locate(caller: Caller, body: Traces) -> portable.Whereabouts:
    """What has become here of another registry's run."""
    found = caller.backend.copies.locate(caller.run(body.run), body.ids)
    if found.name and caller.token.project not in (None, parse_run(found.name).project):
        raise ConflictError(
            f"{body.run} has been moved to a project that the token {caller.token.name!r} does not "
            "reach. Copy it with another token."
        )
    return found


@router.get("/inventory")
@as_json
def inventory(caller: Caller, run: str) -> portable.Inventory:
    """All that the registry has of a run, but for its points and manifests."""
    found = caller.backend.copies.inventory(caller.run(run))
    if not caller.token.hide_secrets:
        return found
    attempts = [replace(a, config=configs.redacted(a.config)) for a in found.run.attempts]
    config = configs.redacted(found.run.config)
    return replace(found, run=replace(found.run, config=config, attempts=attempts))


@router.post("/chunks")
@as_json
def chunks(caller: Caller, body: ChunkNames) -> list[PortableChunk]:
    """Read logged points. They are packed as for `/v1/runs/points`."""
    names = [portable.ChunkName(*each) for each in body.names]
    return caller.backend.copies.chunks(caller.run(body.run), names)


@router.post("/freed")
@as_json
def freed(caller: Caller, body: Ids) -> list[str]:
    """Those of the checkpoints that were here, and are gone for good."""
    return caller.backend.copies.freed(body.ids)


@router.put("/runs", status_code=204)
def receive_run(caller: Trainer, body: CopiedRun) -> None:
    """Create a run or bring it up to date. Until its end, it runs while this is repeated."""
    run = caller.run(body.run)
    caller.backend.copies.receive_run(run, body.as_run(), body.source, body.related)


@router.put("/chunks", status_code=204)
def receive_chunks(caller: Trainer, body: Chunks) -> None:
    """Store logged points. A chunk replaces a shorter one of the same name."""
    run = caller.run(body.run)
    caller.backend.copies.receive_chunks(run, [decoded(c, PortableChunk) for c in body.chunks])


@router.put("/checkpoints")
@as_json
def receive_checkpoint(caller: Trainer, body: CopiedCheckpoint) -> bool:
    """Commit what the jobs have sent or pinned, under the id that it has in the source.

    False if it is, or was, here already. A pinned one needs a `manage` token.
    """
    run, copy, repo = caller.run(body.run), body.as_checkpoint(caller), caller.backend.repo
    manifest = checked_manifest(body.manifest, copy.id)
    sent = replace(manifest, blobs=manifest.held(copy.slimmed))

    def has_arrived(tx: Tx) -> bool:
        row = checkpoints.by_id(tx, copy.id)
        return row is not None and row.run_id == runs.get(tx, run).id

    try:
        shares = uploads.vetted(repo, run.project, body.jobs, body.packs, sent)
    except JobExpiredError:
        # A repeat. As a change, this also writes the files that a killed server may still owe.
        if repo.changed(has_arrived):
            return True
        raise
    return caller.backend.copies.receive_checkpoint(run, copy, manifest, shares)


@router.put("/results", status_code=204)
def receive_results(caller: Trainer, body: Copied) -> None:
    """Add a copied checkpoint's later results; and its pin, which needs a `manage` token."""
    caller.backend.copies.receive_results(caller.run(body.run), body.as_checkpoint(caller))


@router.put("/policies", status_code=204)
def receive_policy(caller: Manager, body: CopiedPolicy) -> None:
    """Store a project's policy, unless someone has set or cleared one for it here."""
    project = caller.project(body.project)
    caller.backend.copies.receive_policy(project, decoded(body.keep, dict[str, Any]))


@router.post("/prune")
@as_json
def apply_policy(caller: Trainer, body: Spared) -> list[str]:
    """Prune a run as after a save, but not the checkpoints spared. The reply has the warnings."""
    return caller.backend.copies.apply_policy(caller.run(body.run), body.spared)


@router.post("/end", status_code=204)
def end_run(caller: Trainer, body: Copied) -> None:
    """Give a copied run the status that it ended with in the source."""
    caller.backend.copies.end_run(caller.run(body.run), body.as_run())
