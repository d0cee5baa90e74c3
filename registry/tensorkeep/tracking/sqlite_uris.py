"""Tracking URIs that name a SQLite file, as SQLAlchemy spells them."""

import os
from pathlib import Path
from urllib.parse import unquote

_SQLITE = "sqlite:///"


def sqlite_file(tracking_uri: str | None) -> Path | None:
    if not tracking_uri or not tracking_uri.startswith(_SQLITE):
        return None
    return Path(unquote(tracking_uri.removeprefix(_SQLITE).partition("?")[0]))


def of_sqlite(path: Path) -> str:
    return _SQLITE + str(path).replace("%", "%25").replace("?", "%3F")


def missing_file(tracking_uri: str) -> Path | None:
    """The path of the URI's SQLite file if that is missing or empty; else None."""
    path = sqlite_file(tracking_uri)
    return path if path and not (path.exists() and path.stat().st_size) else None


def model_registry() -> str | None:
    """$MLFLOW_REGISTRY_URI, which `mlflow.set_registry_uri` sets too."""
    return anchored(os.environ.get("MLFLOW_REGISTRY_URI", "")) or None


def anchored(tracking_uri: str) -> str:
    """The URI with an absolute path, so that it means the same from any working directory."""
    path = sqlite_file(tracking_uri)
    if path is None or path.is_absolute():
        return tracking_uri
    return of_sqlite(path.absolute()) + "".join(tracking_uri.partition("?")[1:])
