"""The jobs of a server's clients. Nothing that a client says of its bytes is taken on trust.

A save is one job, which pins and commits, and one more for each pack that is sent. So a request
that is repeated or late never overwrites a file: what the commit leaves out is a dead job's debris.
Between requests the server remembers nothing. A pack's own index says what was hashed.
"""

import mmap
from collections.abc import Collection, Iterator
from functools import partial
from io import BufferedIOBase

from tensorkeep.catalog import blobs, jobs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import ConflictError, CorruptError, InvalidInputError, MismatchError
from tensorkeep.repository.blob_reader import BlobReader
from tensorkeep.repository.job import open_job
from tensorkeep.repository.repository import Repository
from tensorkeep.store import frames, layout
from tensorkeep.store.draft import JobExpiredError, Written
from tensorkeep.store.manifest import Manifest
from tensorkeep.store.packs import BLOCK, read_index
from tensorkeep.store.writer import MisnamedError, named


def begin(repo: Repository, project: str) -> str:
    """Open a job, which the client must renew. Its id is the server's choice, and so is new."""
    job = layout.new_id()
    repo.changed(lambda tx: jobs.start(tx, job, "save", project))
    return job


def check_open(tx: Tx, project: str, ids: Collection[str]) -> None:
    """Another project's job gets the answer of one that has ended."""
    if jobs.of_project(tx, project, ids) != set(ids):
        raise JobExpiredError


def abandon(repo: Repository, project: str, ids: Collection[str]) -> set[str]:
    """Close those of the jobs that have not committed. Returns those, whose files are debris."""

    def change(tx: Tx) -> set[str]:
        return {job for job in jobs.of_project(tx, project, ids) if jobs.abandon(tx, job)}

    return repo.database.run(repo.gate, change)


def receive(repo: Repository, project: str, body: BufferedIOBase, within: str | None) -> str:
    """Store the frames of `body` as a pack, in a job that stays open. Returns the pack's name.

    A base must be a blob that counts as stored: with `within`, one of that project.
    """
    buffer = memoryview(mmap.mmap(-1, BLOCK))  # On a page, so that it is written without a copy.

    def decoded(size: int, base_id: str) -> Iterator[memoryview]:
        found = repo.query(lambda tx: blobs.sound_and_raw(tx, [base_id], within))
        if (base := found.get(base_id)) is None or base.size != size:
            raise MismatchError("Nothing was stored: a base is unknown. Send its blob whole.")
        try:
            with BlobReader(repo.store, found) as reader:
                reader.prepare(base)
                yield from frames.deltas(body, size, buffer, partial(reader.read, base))
        except CorruptError as error:
            raise MismatchError(f"Nothing was stored: {error}. Send the blob whole.") from None

    with open_job(repo, "save", project) as job:
        pack = job.new_pack()
        try:
            for blob_id, size, base in frames.headers(body):
                whole = partial(frames.blocks, body, size, buffer)
                blocks = partial(decoded, size, base) if base else whole
                pack.add(blob_id, size, named(blob_id, blocks))
        except MisnamedError as error:
            raise MismatchError(f"Nothing was stored: {error}.") from None
        return pack.finish().name


def vetted(
    repo: Repository, project: str, ids: Collection[str], names: Collection[str], manifest: Manifest
) -> list[Written]:
    """What a client has written, by its jobs and packs, if that holds all of the manifest's blobs.

    A blob counts if it lies in one of the packs, or if one of the jobs has pinned it.
    """
    if not all(map(layout.is_pack, names)):
        raise InvalidInputError("Name each pack as the server did when it was sent.")
    owners = {*ids, *(layout.job_of(name) or "" for name in names)}

    def pinned(tx: Tx) -> dict[str, int]:
        check_open(tx, project, owners)
        return {blob.id: blob.size for blob in blobs.find(tx, jobs.pinned(tx, owners)).values()}

    sizes = repo.query(pinned)
    written = {job: Written(job, [], []) for job in owners}
    for name in set(names):
        try:
            pack = read_index(repo.store, name)
        except CorruptError:
            repo.query(lambda tx: check_open(tx, project, owners))
            raise ConflictError(
                f"The server cannot find {name}, so nothing was committed. Save again."
            ) from None
        written[layout.job_of(name) or ""].packs.append(pack)
        sizes |= {blob.id: blob.size for blob in pack.blobs}
    if lacking := [blob for blob in manifest.blobs if sizes.get(blob.id) != blob.size]:
        raise InvalidInputError(
            f"The manifest names {len(lacking):,} blobs that this save has neither sent nor "
            "pinned, so nothing was committed."
        )
    return list(written.values())
