"""Whether an MLflow can be reached, found out without importing MLflow."""

import socket
import ssl
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from tensorkeep import errors
from tensorkeep.tracking import names

_PROBE_SECONDS = 10
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}


def probe(uri: str) -> None:
    """Raise UnavailableError if nothing answers at a tracking URI's address."""
    try:
        parts = urlsplit(uri)
        if parts.scheme in ("http", "https"):
            address = parts.netloc.rpartition("@")[2] + parts.path.rstrip("/")
            urlopen(f"{parts.scheme}://{address}/health", timeout=_PROBE_SECONDS).close()
        elif parts.hostname and (port := _DATABASE_PORTS.get(parts.scheme.partition("+")[0])):
            socket.create_connection((parts.hostname, parts.port or port), _PROBE_SECONDS).close()
    except ValueError:
        return  # The URI is malformed, and MLflow will say how.
    except OSError as error:
        cause = getattr(error, "reason", error)
        # An HTTP or TLS error shows that a server is there, unless a gateway answers in its place.
        answered = isinstance(error, HTTPError) and error.code not in (502, 503, 504)
        if not answered and not isinstance(cause, ssl.SSLError):
            raise errors.UnavailableError(
                f"MLflow at {names.shown(uri)} cannot be reached ({cause}). Is it running?"
            ) from None
