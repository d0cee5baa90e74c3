"""The errors that tensorkeep raises. A message names the thing, the cause and the remedy."""

__all__ = [
    "ConflictError",
    "CorruptError",
    "DeviceError",
    "InvalidInputError",
    "MismatchError",
    "NotFoundError",
    "TensorkeepError",
    "UnavailableError",
]


class TensorkeepError(Exception):
    """The root of every error that tensorkeep raises."""


class NotFoundError(TensorkeepError):
    """No such registry, run, checkpoint or file."""


class CorruptError(TensorkeepError):
    """Stored bytes are missing or fail their checksum."""


class MismatchError(TensorkeepError):
    """Names or shapes do not fit what they are loaded into."""


class ConflictError(TensorkeepError):
    """The registry's state forbids the call: another owner, a protection, a stale catalog."""


class InvalidInputError(TensorkeepError):
    """An argument, a state or a file cannot be used as given."""


class DeviceError(TensorkeepError):
    """The device asked for cannot be used."""


class UnavailableError(TensorkeepError):
    """A disk, database or service failed; the same call may work later."""
