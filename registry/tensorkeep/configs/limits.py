"""How large a config may be. Aliases count each time they are used."""

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_TEXT = 32_000_000

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself"
TOO_MANY = f"holds more than {MAX_VALUES:,} values, counting each use of an alias"
TOO_LONG = f"holds more than {MAX_TEXT // 1_000_000} MB of text"


class TooManyValuesError(Exception):
    """One value, such as an array or a range, would expand past the limit."""


class Cycle:
    """Stands for an alias to an object that is still being read, such as a link to a parent."""
