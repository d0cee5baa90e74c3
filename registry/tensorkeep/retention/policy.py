"""`Keep`: a retention policy, checked when it is made."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import durationpy

from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import Ranking, parse_ranking

_KEEPING = ("last", "best", "every", "within", "daily", "weekly")
_COUNTS = ("last", "top", "every", "daily", "weekly", "optimizer_last")
_UNITS = ("", "k", "m", "g", "t", "p")
_SPELLED = {
    "weeks?": "w",
    "days?": "d",
    "hours?|hrs?": "h",
    "minutes?|mins?": "m",
    "seconds?|secs?": "s",
}


def parse_duration(value: object, name: str) -> timedelta:
    span = value if isinstance(value, timedelta) else timedelta()
    if isinstance(value, str):
        # A lone capital M may mean months as well as minutes, so it is left for the refusal.
        text = re.sub(r"\s+", "", value if re.search(r"\dM$", value) else value.lower())
        for spelled, unit in _SPELLED.items():
            text = re.sub(rf"(?<=\d)(?:{spelled})(?![a-z])", unit, text)
        try:
            span = durationpy.from_str(text)
        except ValueError:
            span = timedelta()
    if span <= timedelta():
        raise InvalidInputError(
            f"{name}={value!r} is not a length of time. Write a positive number with a unit, "
            "such as '90m', '12h', '2d' or '4w'."
        )
    return span


def parse_size(value: object) -> int:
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
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(size) < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if abs(size) < 100 else f"{size:.0f} {unit}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Keep:
    """Which checkpoints stay: those that any of the rules, `last` to `weekly`, keeps.

    `optimizer_last`, `idle` and `max_bytes` are limits that take from what the rules keep.
    """

    last: int | None = None
    best: str | Sequence[str] | None = None
    top: int = 1
    every: int | None = None
    within: str | timedelta | None = None
    daily: int | None = None
    weekly: int | None = None
    optimizer_last: int | None = None
    idle: str | timedelta | None = None
    max_bytes: str | int | None = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None or name == "top":
                object.__setattr__(self, name, _count(name, value))
        if self.best is not None:
            listed = self.best if isinstance(self.best, list | tuple) else [self.best]
            best = tuple(dict.fromkeys(str(parse_ranking(each)) for each in listed))
            object.__setattr__(self, "best", best[0] if len(best) == 1 else best or None)
        for name in ("within", "idle"):
            if (value := getattr(self, name)) is not None:
                span = parse_duration(value, name)
                text = value if isinstance(value, str) else durationpy.to_str(span)
                object.__setattr__(self, name, text)
        if self.max_bytes is not None:
            size = parse_size(self.max_bytes)
            if not isinstance(self.max_bytes, str):
                object.__setattr__(self, "max_bytes", size)
        if self.top != 1 and not self.best:
            raise InvalidInputError("`top` counts the best by a metric. Add best='metric:min'.")
        if not any(getattr(self, name) for name in _KEEPING):
            raise InvalidInputError(
                f"This policy would keep nothing. Give at least one of {', '.join(_KEEPING)}."
            )

    def to_dict(self) -> dict[str, Any]:
        """The rules that are set, as `Keep(**rules)` and a policy file take them."""
        rules = {f.name: getattr(self, f.name) for f in fields(self)}
        return {
            f.name: list(rules[f.name]) if isinstance(rules[f.name], tuple) else rules[f.name]
            for f in fields(self)
            if rules[f.name] != f.default
        }

    def __repr__(self) -> str:
        return f"Keep({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def _count(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < 1:
        raise InvalidInputError(f"`{name}` must be a whole number of at least 1; got {value!r}.")
    return int(value)


def rankings(keep: Keep) -> list[Ranking]:
    listed = [keep.best] if isinstance(keep.best, str) else keep.best or ()
    return [parse_ranking(each) for each in listed]


def from_rules(rules: Mapping[Any, Any]) -> Keep:
    """From names as flags or a file spell them."""
    known = [f.name for f in fields(Keep)]
    named: dict[str, Any] = {}
    for key, value in dict(rules).items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The rules are {', '.join(known)}."
            raise InvalidInputError(f"A policy has no rule `{key}`. {hint}")
        if name in named:
            raise InvalidInputError(f"The policy gives `{name}` twice. Keep one.")
        named[name] = value
    return Keep(**{name: value for name, value in named.items() if value is not None})
