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
# Ends the path of a version that has a key or a builder. A release that knows of neither still
# protects its checkpoint, but finds no files there, and so cannot download the wrong weights.
_CHOSEN = "/chosen"
MODEL_ID = re.compile(r"\bm-[0-9a-f]{32}\b")


class Pointer(NamedTuple):
    """A checkpoint, where its registry was when MLflow heard of it, and what `promote` chose."""

    id: str
    run: str
    registry: str
    key: str | None = None
    model: str | None = None

    @property
    def folder(self) -> str:
        """The path of its URI."""
        return self.id if self.key is None and self.model is None else self.id + _CHOSEN


def of_checkpoint(
    checkpoint: Checkpoint, registry: str, key: str | None = None, model: str | None = None
) -> str:
    """The URI of a checkpoint. It has the registry's URL, without its password or query."""
    if "://" in registry:
        parts = urlsplit(registry)
        user = f"{parts.username}@" if parts.username else ""
        registry = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    run = _quoted(f"{checkpoint.project}/{checkpoint.run}")
    options = ("key", key), ("model", model)
    chosen = "".join(f"&{name}={_quoted(text)}" for name, text in options if text is not None)
    path = Pointer(checkpoint.id, run, registry, key, model).folder
    return f"tensorkeep://checkpoints/{path}?run={run}&registry={_quoted(registry)}{chosen}"


def pointer(uri: str) -> Pointer | None:
    found = re.match(r"tensorkeep://checkpoints/+(\w+)", uri)
    if found is None:
        return None
    chosen = map(_fields(uri).get, ("key", "model"))
    return Pointer(found[1], field(uri, "run"), field(uri, "registry"), *chosen)


def of_files(root: str, name: str, *, embedded: bool = False) -> str:
    """An experiment's location: its ordinary files lie in the folder `name` under `root`."""
    return f"tensorkeep://{'folder' if embedded else 'files'}/{name}?at={_quoted(root)}"


def field(uri: str, name: str) -> str:
    return _fields(uri).get(name, "")


def _fields(uri: str) -> dict[str, str]:
    """The values of the URI's query, with `_quoted` undone."""
    pairs = (pair.partition("=") for pair in urlsplit(uri).query.split("&"))
    return {name: unquote(text.replace("*", "")) for name, _, text in pairs}


def _quoted(text: str) -> str:
    # MLflow refuses two dots in a row anywhere in a query, however they are encoded.
    return re.sub(r"\.(?=\.|%25)|%25", r"\g<0>*", quote(text))
