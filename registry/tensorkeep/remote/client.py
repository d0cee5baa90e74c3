"""From a server's URL to a source."""

from tensorkeep.api.source import Source
from tensorkeep.errors import UnavailableError


def connect(url: str, token: str | None) -> Source:
    """Sends nothing yet. With no `token`, it takes $TENSORKEEP_TOKEN."""
    try:
        from tensorkeep.remote.connection import Connection
        from tensorkeep.remote.source import Remote
    except ImportError:
        raise UnavailableError(
            "An http:// registry needs httpx. Install tensorkeep with its `server` extra."
        ) from None
    return Remote(Connection(url, token))
