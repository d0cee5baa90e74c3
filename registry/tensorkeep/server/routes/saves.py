"""The routes of a save: open a job, ask what is missing, send that, and commit."""

import io
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio.from_thread
import anyio.to_thread
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from tensorkeep import configs
from tensorkeep.backend.http import wire
from tensorkeep.catalog import checkpoints, holds, jobs
from tensorkeep.errors import CorruptError, InvalidInputError, TensorkeepError
from tensorkeep.maintenance import debris
from tensorkeep.metrics.values import as_floats
from tensorkeep.records import Checkpoint, moment
from tensorkeep.refs import check_step, parse_reference
from tensorkeep.repository import uploads
from tensorkeep.repository.commits import JobOutlet
from tensorkeep.repository.job import Job
from tensorkeep.server.access import Access, Trainer
from tensorkeep.server.replies import as_json, reply
from tensorkeep.server.routes.changes import Body
from tensorkeep.server.routes.training import Writing
from tensorkeep.settings import lifetime
from tensorkeep.store import layout
from tensorkeep.store.draft import JobExpiredError
from tensorkeep.store.folder import FolderStore, explained, make_directory
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import read_index
from tensorkeep.store.writer import MAX_BLOBS

router = APIRouter(prefix="/v1", tags=["Save"])

_UPLOADS = anyio.CapacityLimiter(32)
"""Uploads have threads of their own, so that renewals never wait for them. Others queue."""
_BUFFER = 1 << 20
_SILENT_LIFETIMES = 5

JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")]
BlobId = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class InProject(Body):
    project: str


class OfJob(InProject):
    job: JobId


class OfJobs(InProject):
    jobs: list[JobId]


class OfBlobs(OfJob):
    blobs: list[BlobId] = Field(max_length=MAX_BLOBS)


class Commit(Writing):
    jobs: list[JobId] = Field(min_length=1, description="The first one's id is the checkpoint's.")
    packs: list[str]
    manifest: str


@router.post("/jobs")
@as_json
def begin(caller: Trainer, body: InProject) -> str:
    """Open a job, and give its id. It lasts 60 s by default, unless it is renewed."""
    repo = caller.backend.repo
    job = uploads.begin(repo, caller.project(body.project))
    if isinstance(repo.store, FolderStore):
        # Made here, since the server may not be able to write to a folder that a client made.
        with explained("create", folder := Path(repo.store.url, layout.pack(job, 0)).parent):
            make_directory(folder)
    return job


@router.post("/jobs/renew", status_code=204)
def renew(caller: Trainer, body: OfJobs) -> None:
    """Extend those of the jobs that are still open."""
    project = caller.project(body.project)
    with caller.backend.repo.write() as tx:
        for job in jobs.of_project(tx, project, body.jobs):
            holds.renew(tx, job)


@router.post("/jobs/withdraw", status_code=204)
def withdraw(caller: Trainer, body: OfJobs) -> None:
    """Close those of the jobs that have not committed, and delete their files."""
    repo = caller.backend.repo
    closed = uploads.abandon(repo, caller.project(body.project), body.jobs)
    debris.delete(repo, debris.files_of(repo, closed))


def _outlet(caller: Access, body: OfJob) -> JobOutlet:
    repo, project = caller.backend.repo, caller.project(body.project)
    repo.query(lambda tx: uploads.check_open(tx, project, [body.job]))
    return JobOutlet(Job(repo, body.job), caller.token.project)


@router.post("/jobs/stored")
@as_json
def stored(caller: Trainer, body: OfBlobs) -> list[str]:
    """Those of the blobs that need not be sent. A project's token learns only of its own."""
    return list(_outlet(caller, body).stored(body.blobs))


@router.post("/jobs/pin")
@as_json
def pin(caller: Trainer, body: OfBlobs) -> list[str]:
    """Keep stored blobs until the job ends. The reply lacks those that must be sent after all."""
    outlet = _outlet(caller, body)
    return list(outlet.pin(outlet.stored(body.blobs)))


@router.post("/jobs/probe")
@as_json
def probe(caller: Trainer, body: OfJob) -> bool:
    """Whether the server can read and delete the job's pack 0, which the client has written."""
    store, name = caller.backend.repo.store, layout.pack(_outlet(caller, body).id, 0)
    try:
        empty = not read_index(store, name).blobs
        if empty:
            store.delete(name)
    except TensorkeepError:
        return False
    return empty


class _Upload(io.RawIOBase):
    """A request's body, for a worker thread to read."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._held = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        return anyio.from_thread.run(self._fill, memoryview(into))

    async def _fill(self, into: memoryview) -> int:
        filled = 0
        while filled < len(into) and (self._held or await self._next()):
            count = min(len(self._held), len(into) - filled)
            into[filled : filled + count], self._held = self._held[:count], self._held[count:]
            filled += count
        return filled

    async def _next(self) -> bool:
        try:
            with anyio.fail_after(_SILENT_LIFETIMES * lifetime()):
                self._held = memoryview(await anext(self._chunks, b""))
        except TimeoutError:
            raise JobExpiredError from None
        except ClientDisconnect:
            raise InvalidInputError("The client went away during its upload.") from None
        return bool(self._held)


@router.post(
    "/packs",
    response_model=str,
    openapi_extra={"requestBody": {"required": True, "content": {wire.BINARY: {}}}},
)
async def upload(caller: Trainer, request: Request, project: str) -> Response:
    """Store blobs as one pack, in a job of its own, and give the pack's name.

    Each blob is its BLAKE3 (32 bytes), its size (8 bytes, little-endian) and its bytes. With the
    size's top bit set, it is a delta: there follow the BLAKE3 of a base that is stored, and for
    each 4 MiB block its codec (1 byte), its length (4) and its coded bytes.
    """
    body = io.BufferedReader(_Upload(request.stream()), _BUFFER)
    repo, within = caller.backend.repo, caller.token.project
    receive = partial(uploads.receive, repo, caller.project(project), body, within)
    return reply(await anyio.to_thread.run_sync(receive, limiter=_UPLOADS), str)


def checked_manifest(text: str, checkpoint_id: str) -> Manifest:
    """A client's manifest, if the catalog and each later reader can use all that it says."""
    try:
        manifest = Manifest.from_bytes(text.encode(), checkpoint_id)
        label = manifest.label
        origin = label.origin or {"group": "", "path": "", "digests": []}
        texts = [label.file or "", origin["group"], origin["path"], *origin["digests"]]
        kinds: list[tuple[object, type]] = [(text, str) for text in texts]
        kinds += [(label.config, dict), (label.signature or {}, dict)]
        kinds += [pair for b in manifest.blobs for pair in zip(b, (str, int, bool), strict=True)]
        if not all(isinstance(value, kind) for value, kind in kinds):
            raise TypeError("a value has the wrong type")
        moment(manifest.created)
        if not all(parse_reference(parent).id for parent in label.parents):
            raise ValueError("a parent is not named by its id")
        configs.redacted(label.config)
        manifest.to_bytes()
    except (CorruptError, LookupError, OSError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInputError(f"The manifest was refused: {error}.") from None
    step = None if label.file and label.step is None else check_step(label.step)
    return replace(manifest, label=replace(label, step=step, metrics=as_floats(label.metrics)))


@router.post("/checkpoints")
@as_json
def commit(caller: Trainer, body: Commit) -> Checkpoint:
    """Make a checkpoint of what the jobs have sent or pinned. It is durable on return."""
    run, backend = body.handle(caller), caller.backend
    manifest = checked_manifest(body.manifest, body.jobs[0])
    label = replace(manifest.label, project=run.target.project, run=run.target.run or "")
    try:
        shares = uploads.vetted(backend.repo, label.project, body.jobs, body.packs, manifest)
    except JobExpiredError:
        # A repeat. As a change, this also writes the marker that a killed server may still owe.
        row = backend.repo.changed(lambda tx: checkpoints.by_id(tx, manifest.id))
        if row is None or row.run_id != run.id:
            raise
        return row.checkpoint
    return backend.bytes.commit(run, replace(manifest, label=label), shares)
