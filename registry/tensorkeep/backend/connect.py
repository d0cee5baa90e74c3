"""From a registry's URL to its backend: the one place that tells the two kinds apart."""

from typing import Literal

from tensorkeep.backend.interface import Backend
from tensorkeep.backend.local.backend import open_local
from tensorkeep.settings import is_server


def connect(
    url: str, store: str | None, mlflow: str | Literal[False] | None, token: str | None
) -> Backend:
    """Touches nothing yet. With no `token`, a server is given $TENSORKEEP_TOKEN."""
    if not is_server(url):
        return open_local(url, store, mlflow)
    from tensorkeep.backend.http.client import open_http

    return open_http(url, token)
