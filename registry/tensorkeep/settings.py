"""What tensorkeep takes from its surroundings: variables, limits and who is running it."""

import getpass
import logging
import os
import re
import resource
import socket
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorkeep.errors import InvalidInputError

FORMAT = 2
"""The version of the store. The second added runs' records, and lists of tombstones."""

TRASH_SECONDS = 24 * 3600
CLOCK_SKEW_SECONDS = 300
"""By how much two clocks may differ before one of them is taken to be wrong."""
_FILES_PER_WORKER = 256

log = logging.getLogger("tensorkeep")


def registry_url(url: str | os.PathLike[str] | None) -> str:
    """The URL to use, with a folder made absolute so that a later chdir does not move it."""
    text = os.fspath(url) if url else os.environ.get("TENSORKEEP_URL") or ".tensorkeep"
    if text.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        return "postgresql://" + text.split("://", 1)[1]
    if is_server(text):
        return text
    if "://" in text:
        raise InvalidInputError(
            "A registry is a folder, postgresql://… or http(s)://…, not "
            f"{text.split('://')[0]}://…. To keep the bytes in S3, pass that as the store."
        )
    return str(Path(text).expanduser().absolute())


def is_server(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def only_directly(url: str) -> InvalidInputError:
    """The error for what a server does not offer."""
    return InvalidInputError(
        f"{without_secrets(url)} is a server, which leaves set-up, tokens and maintenance to its "
        "own host. For this call connect directly, with the registry's folder or postgresql:// URL."
    )


def without_secrets(url: str) -> str:
    """A URL that is safe to show."""
    url = re.sub(r"(://[^/:@]*):.*@", r"\1:***@", url)
    return re.sub(r"(?i)(password|token|secret)=[^&\s]*", r"\1=***", url)


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TENSORKEEP_CACHE") or home / "tensorkeep")


def lifetime() -> float:
    """Seconds that a heartbeat, job, lease or lock lasts unless its holder renews it."""
    text = os.environ.get("TENSORKEEP_LEASE_SECONDS") or "60"
    if not re.fullmatch(r"\d+(\.\d+)?", text) or not float(text):
        raise InvalidInputError(f"$TENSORKEEP_LEASE_SECONDS is {text!r}; set a positive number.")
    return float(text)


def cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def num_workers() -> int:
    """Suggest a DataLoader's `num_workers` for this machine.

    Returns:
        The CPUs that this process may use, less two. If the open-file limit allows fewer workers,
        that number, with a warning.
    """
    wanted = max(cpus() - 2, 0)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY or limit // _FILES_PER_WORKER >= wanted:
        return wanted
    log.warning(
        "The open-file limit of %d allows %d DataLoader workers where the CPUs allow %d. "
        "Raise it with `ulimit -n %d`.",
        limit,
        limit // _FILES_PER_WORKER,
        wanted,
        wanted * _FILES_PER_WORKER,
    )
    return limit // _FILES_PER_WORKER


@cache
def process_table() -> str:
    """Equal for two processes only if a pid means the same to both; empty where unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}.{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


class Actor(NamedTuple):
    """Who makes a change, and from which process."""

    name: str
    """For the audit log."""
    process: str
    """`process_table():pid`. Its holds and runs end with it; with no pid, when they expire."""


def this_actor() -> Actor:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        user = str(os.getuid())
    return Actor(f"{user}@{socket.gethostname()}", f"{process_table()}:{os.getpid()}")


def client_actor(name: str) -> Actor:
    """A server's client, whose holds must outlive a restart of the server."""
    return Actor(name, f"{process_table()}:")


def has_exited(process: str) -> bool:
    """True only if it is certain, which spares a wait for the expiry of what the process held."""
    table, _, pid = process.rpartition(":")
    if not table or table != process_table():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return False
