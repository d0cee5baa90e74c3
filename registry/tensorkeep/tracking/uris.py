"""The `tensorkeep://` URIs and the tags by which MLflow's records point at a registry."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tensorkeep.records import Checkpoint

CHECKPOINT_TAG = "tensorkeep.checkpoint"
URI_TAG = "tensorkeep.uri"
RUN_TAG = "tensorkeep.run"
RUN_ID_TAG = "tensorkeep.run_id"
# Marks the logged models made by releases that record their Model Registry in the catalog.
NOTED_TAG = "tensorkeep.registry_noted"
EMBEDDED_ARTIFACTS = "mlflow-artifacts"
MODEL_ID = re.compile(r"\bm-[0-9a-f]{32}\b")


class Pointer(NamedTuple):
    """A checkpoint, and where its registry was when MLflow heard of it."""

    id: str
    run: str
    registry: str


def of_checkpoint(checkpoint: Checkpoint, registry: str) -> str:
    """The URI of a checkpoint. It has the registry's URL, without its password or query."""
    if "://" in registry:
        parts = urlsplit(registry)
        user = f"{parts.username}@" if parts.username else ""
        registry = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    run = _quoted(f"{checkpoint.project}/{checkpoint.run}")
    return f"tensorkeep://checkpoints/{checkpoint.id}?run={run}&registry={_quoted(registry)}"


def pointer(uri: str) -> Pointer | None:
    found = re.match(r"tensorkeep://checkpoints/+(\w+)", uri)
    if found is None:
        return None
    return Pointer(found[1], field(uri, "run"), field(uri, "registry"))


def of_files(root: str, name: str, *, embedded: bool = False) -> str:
    """An experiment's location: its ordinary files lie in the folder `name` under `root`."""
    return f"tensorkeep://{'folder' if embedded else 'files'}/{name}?at={_quoted(root)}"


def field(uri: str, name: str) -> str:
    """One value of the URI's query, with `_quoted` undone."""
    fields = dict(pair.partition("=")[::2] for pair in urlsplit(uri).query.split("&"))
    return unquote(fields.get(name, "").replace("*", ""))


def _quoted(text: str) -> str:
    # MLflow refuses two dots in a row anywhere in a query, however they are encoded.
    return re.sub(r"\.(?=\.)", ".*", quote(text))
