"""Tracking URIs that name a SQLite file, as SQLAlchemy spells them."""

from pathlib import Path
from urllib.parse import unquote

_SQLITE = "sqlite:///"


def sqlite_file(tracking_uri: str | None) -> Path | None:
    if not tracking_uri or not tracking_uri.startswith(_SQLITE):
        return None
    return Path(unquote(tracking_uri.removeprefix(_SQLITE).partition("?")[0]))


def of_sqlite(path: Path) -> str:
    return _SQLITE + str(path).replace("%", "%25").replace("?", "%3F")


def anchored(tracking_uri: str) -> str:
    """The URI as it must be spelled to mean the same from another working directory."""
    path = sqlite_file(tracking_uri)
    if path is None or path.is_absolute():
        return tracking_uri
    return of_sqlite(path.absolute()) + "".join(tracking_uri.partition("?")[1:])
