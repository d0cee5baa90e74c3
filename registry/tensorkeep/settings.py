"""What tensorkeep takes from its surroundings: variables, limits and who is running it."""

import getpass
import logging
import os
import re
import resource
import socket
from functools import cache
from pathlib import Path

from tensorkeep.errors import InvalidInputError

FORMAT = 1
"""The version of everything in the store: its layout, packs and manifests."""

TRASH_SECONDS = 24 * 3600
_FILES_PER_WORKER = 256

log = logging.getLogger("tensorkeep")


def registry_url(url: str | os.PathLike[str] | None) -> str:
    """The URL to use, with a folder made absolute so that a later chdir does not move it."""
    text = os.fspath(url) if url else os.environ.get("TENSORKEEP_URL") or ".tensorkeep"
    if text.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        return "postgresql://" + text.split("://", 1)[1]
    if text.startswith(("http://", "https://")):
        return text
    if "://" in text:
        raise InvalidInputError(
            "A registry is a folder, postgresql://… or http(s)://…, not "
            f"{text.split('://')[0]}://…. To keep the bytes in S3, pass that as the store."
        )
    return str(Path(text).expanduser().absolute())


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
    """A DataLoader's `num_workers`: the usable CPUs less two, within the open-file limit."""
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


def actor() -> str:
    """Who the audit log names."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


@cache
def _process_table() -> str:
    """Equal for two processes only if a pid means the same to both; empty where unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}.{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


def this_process() -> str:
    return f"{_process_table()}:{os.getpid()}"


def has_exited(process: str) -> bool:
    """True only if it is certain, which spares a wait for the expiry of what the process held."""
    table, _, pid = process.rpartition(":")
    if not table or table != _process_table():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return False
