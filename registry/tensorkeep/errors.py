"""The errors that tensorkeep raises. A message names the thing, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class TensorkeepError(Exception):
    """The root of every error that tensorkeep raises.

    Example:
        try:
            registry.load_into(model, "detector@best")
        except tk.TensorkeepError as error:
            print(error)  # What failed, why, and what to do about it.
    """


class NotFoundError(TensorkeepError):
    """There is no such registry, run, checkpoint, tensor or file."""


class CorruptError(TensorkeepError):
    """Stored bytes are missing or fail their checksum."""


class MismatchError(TensorkeepError):
    """A checkpoint's names, shapes or contents do not fit what it is loaded into."""


class ConflictError(TensorkeepError):
    """The registry's state forbids the call.

    For example, another process owns the run, the checkpoint is pinned or leased, or the catalog
    and the store disagree.
    """


class PlanChangedError(ConflictError):
    """A policy would no longer do what its preview showed, so nothing was changed."""


class InvalidInputError(TensorkeepError):
    """An argument, a state or a file cannot be used as given."""


class DeviceError(TensorkeepError):
    """The device asked for cannot be used."""


class UnavailableError(TensorkeepError):
    """A disk, database or service failed; the same call may work later."""


_in_command = ContextVar("in_command", default=False)


def advice(*, python: str, command: str) -> str:
    """Choose the wording of a remedy: `command` in the command line, else `python`."""
    return command if _in_command.get() else python


@contextmanager
def advice_for_commands() -> Iterator[None]:
    """Make `advice` speak of flags rather than arguments while the block runs."""
    before = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(before)
