"""Sizes and lengths of time, as people write and read them."""

import numbers
import re
from datetime import timedelta
from decimal import Decimal

import durationpy

from tensorkeep.errors import InvalidInputError

_UNITS = ("", "k", "m", "g", "t", "p")
_SPELLED = {
    "weeks?": "w",
    "days?": "d",
    "hours?|hrs?": "h",
    "minutes?|mins?": "m",
    "seconds?|secs?": "s",
}


def parse_duration(value: object, name: str) -> timedelta:
    """Read a timedelta, or text such as `"90m"` or `"2 days"`. Errors call the value `name`."""
    span = value if isinstance(value, timedelta) else timedelta()
    if isinstance(value, str):
        # A capital M may mean months or minutes, so it stays a capital, which is refused below.
        text = re.sub(r"\s+", "", value if re.search(r"\dM$", value) else value.lower())
        for spelled, unit in _SPELLED.items():
            text = re.sub(rf"(?<=\d)(?:{spelled})(?![a-z])", unit, text)
        try:
            span = durationpy.from_str(text)
        except (ValueError, OverflowError):
            span = timedelta()
    if span <= timedelta():
        raise InvalidInputError(
            f"{name}={value!r} is not a length of time. Write a positive number with a unit, "
            "such as '90m', '12h', '2d' or '4w'."
        )
    return span


def parse_size(value: object) -> int:
    """Read `max_bytes`: a number of bytes, or text such as `"200GB"` or `"1.5TiB"`."""
    size = 0
    if isinstance(value, str):
        if found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?))?b?", value.strip().lower()):
            size = int(
                Decimal(found[1]) * (1024 if found[3] else 1000) ** _UNITS.index(found[2] or "")
            )
    elif (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < 2**63
    ):
        size = int(float(value))
    if size < 1:
        raise InvalidInputError(
            f"max_bytes={value!r} is not a size. Write a number of bytes, or one with a unit, "
            "such as '200GB' or '1.5TiB'."
        )
    return size


def format_size(size: float) -> str:
    """Spell a size as the commands and the dashboard do.

    Args:
        size: A number of bytes.

    Returns:
        Up to three digits and a unit in powers of 1,000, such as `"1.23 GB"`.
    """
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(size) < 999.5 or unit == "TB":
            break
        size /= 1000
    digits = ".3g" if abs(size) < 10 else ".1f" if abs(size) < 99.95 and unit != "B" else ".0f"
    return f"{size:{digits}} {unit}"
