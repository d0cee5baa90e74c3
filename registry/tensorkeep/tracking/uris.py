"""The `tensorkeep://` URIs that MLflow holds, and what tensorkeep reads out of tracking URIs."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tensorkeep.records import Checkpoint

CHECKPOINT_TAG = "tensorkeep.checkpoint"
URI_TAG = "tensorkeep.uri"
RUN_TAG = "tensorkeep.run"
EMBEDDED_ARTIFACTS = "mlflow-artifacts"
MODEL_ID = re.compile(r"\bm-[0-9a-f]{32}\b")

_SQLITE = "sqlite:///"


class Pointer(NamedTuple):
    """A checkpoint, and where its registry was when MLflow heard of it."""

    id: str
    run: str
    registry: str


def of_checkpoint(checkpoint: Checkpoint, registry: str) -> str:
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
    fields = dict(pair.partition("=")[::2] for pair in urlsplit(uri).query.split("&"))
    return unquote(fields.get(name, "").replace("*", ""))


def sqlite_file(tracking_uri: str | None) -> Path | None:
    if not tracking_uri or not tracking_uri.startswith(_SQLITE):
        return None
    return Path(unquote(tracking_uri.removeprefix(_SQLITE).partition("?")[0]))


def of_sqlite(path: Path) -> str:
    return _SQLITE + str(path).replace("%", "%25").replace("?", "%3F")


def anchored(tracking_uri: str) -> str:
    """The URI as it must be spelled to mean the same from another working directory."""
    path = sqlite_file(tracking_uri)
    return of_sqlite(path.absolute()) if path and not path.is_absolute() else tracking_uri


def _quoted(text: str) -> str:
    # MLflow refuses two dots in a row anywhere in a query, however they are encoded.
    return re.sub(r"\.(?=\.)", ".*", quote(text))
