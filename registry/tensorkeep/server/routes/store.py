"""The routes for a client that can open the server's store itself."""

from fastapi import APIRouter
from pydantic import Field

from tensorkeep.backend.http import wire
from tensorkeep.catalog import blobs, checkpoints, schema
from tensorkeep.catalog.database import Tx
from tensorkeep.server.access import Caller
from tensorkeep.server.replies import as_json
from tensorkeep.server.routes.changes import Body
from tensorkeep.settings import without_secrets
from tensorkeep.store.folder import FolderStore
from tensorkeep.store.packs import Blob
from tensorkeep.store.writer import MAX_BLOBS

router = APIRouter(prefix="/v1", tags=["Load"])


class Locations(Body):
    ref: str
    blobs: list[str] = Field(max_length=MAX_BLOBS)


@router.get("/registry")
@as_json
def registry(caller: Caller) -> wire.About:
    """The registry's id, the folder of its store if that is one, and its MLflow."""
    repo, mlflow = caller.backend.repo, caller.backend.admin.mlflow_uri()
    folder = repo.store.url if isinstance(repo.store, FolderStore) else None
    return wire.About(repo.query(schema.header).id, folder, mlflow and without_secrets(mlflow))


@router.post("/locations")
@as_json
def locations(caller: Caller, body: Locations) -> list[wire.Location]:
    """Where those of the blobs that are the checkpoint's lie in the store, and their bases."""
    checkpoint = caller.backend.checkpoints.get(caller.ref(body.ref))

    def locate(tx: Tx) -> dict[str, Blob]:
        return blobs.locate(tx, checkpoints.blobs_of(tx, [checkpoint.id]).intersection(body.blobs))

    return [(*b[:5], b.table.hex(), b.base) for b in caller.backend.repo.query(locate).values()]
