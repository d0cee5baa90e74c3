"""From a registry's URL to its backend: the one place that tells the two kinds apart."""

from typing import Literal

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.local.backend import open_local
from tensorkeep.errors import UnavailableError
from tensorkeep.settings import is_server


def connect(
    url: str, store: str | None, mlflow: str | Literal[False] | None, token: str | None
) -> Backend:
    """Touches nothing yet. With no `token`, a server is given $TENSORKEEP_TOKEN."""
    if not is_server(url):
        return open_local(url, store, mlflow)
    try:
        from tensorkeep.backend.http.client import open_http
    except ImportError as error:
        raise UnavailableError(
            f"An http:// registry needs {error.name}. Install tensorkeep with its `server` extra."
        ) from None
    return open_http(url, token)
