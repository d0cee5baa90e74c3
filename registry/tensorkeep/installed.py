"""What is installed: which of tensorkeep's two distributions, and what the light one leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata

from tensorkeep.errors import UnavailableError

FULL = "Install the full tensorkeep in place of tensorkeep-skinny."


@cache
def version_of(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def own_version() -> str:
    return version_of("tensorkeep", "tensorkeep-skinny") or "unknown"


@contextmanager
def needed_for(purpose: str, remedy: str | None = None) -> Iterator[None]:
    """Around imports that may fail: raises an UnavailableError that says what to install.

    With no `remedy`, it is enough to install the one package.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "a package").partition(".")[0]
        remedy = remedy or f"Run `pip install {package}`."
        raise UnavailableError(
            f"{purpose} needs {package}, which is not installed. {remedy}"
        ) from None
