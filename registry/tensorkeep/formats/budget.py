"""What a file may cost to read, and the one error that a bad file raises."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

from tensorkeep.errors import InvalidInputError

MAX_DEPTH = 64
MAX_OPCODES = 20_000_000
# A file may unfold, by compression, shared references or overlapping views, to this many times
# its size plus the allowance.
MAX_GROWTH = 32
ALLOWANCE = 64 << 20
# Skimming reads tensors up to this size, since a step or a metric may be one.
SKIM_BYTES = 64


class UnreadableError(InvalidInputError):
    """Why a file cannot be imported, worded to follow the file's name."""


class Budget:
    """Counts the bytes that a file claims before they are taken."""

    def __init__(self, size: int, what: str) -> None:
        self._limit = ALLOWANCE + MAX_GROWTH * size
        self._spent = 0
        self._what = what

    def spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > self._limit:
            raise UnreadableError(
                f"claims {self._what} of more than {self._limit:,} bytes, far beyond its own size"
            )


# What Python, torch and NumPy raise when given the values of a malformed file.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


@contextmanager
def reading() -> Iterator[None]:
    """Turn whatever goes wrong with a file's contents into `UnreadableError`."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"cannot be read ({error.strerror or error})") from error
    except _MALFORMED as error:
        detail = str(error).partition("\n")[0][:120]
        raise UnreadableError(f"is cut off or damaged ({detail})") from error


@contextmanager
def part(path: Path) -> Iterator[None]:
    """Like `reading`, for one file of a checkpoint that is made of several."""
    try:
        with reading():
            if not path.is_file():
                raise UnreadableError("is missing")
            yield
    except UnreadableError as error:
        raise UnreadableError(f"is incomplete: {path.name} {error}") from error
