"""Conditions as typed: `optimizer.lr<0.01 status=finished tags.stage="in review"`."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorkeep.errors import InvalidInputError

MAX_LENGTH = 10_000
_QUOTED = r"""(?:"[^"]*"|'[^']*'|“[^”]*”|‘[^’]*’)"""  # noqa: RUF001
_CONDITION = re.compile(
    rf"""\s*({_QUOTED}|[^\s=!<>,]+)\s*(==|!=|<=|>=|=|<|>)"""
    rf"""\s*({_QUOTED}|\[[^\]]*\]|[^\s,;&=!<>"'][^\s,;&]*)"""
    r"(?:[\s,;&]+|$)(?:and\s+(?=[^\s=!<>]))?",
    re.IGNORECASE,
)
_COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    value: str

    @cached_property
    def _number(self) -> float | None:
        return number(self.value)

    def accepts(self, value: Any, *, as_text: bool = False) -> bool:
        """With `as_text`, `1.10` does not equal `1.1`."""
        compare, orders = _COMPARE[self.sign], self.sign[0] in "<>"
        if as_text and not orders:
            return compare(value.casefold(), self.value.casefold())
        own, wanted = number(value), self._number
        if orders:
            return own is not None and compare(own, wanted)
        if own is None or wanted is None:
            return compare(_text(value), _text(self.value))
        return compare(own, wanted)

    def suits(self, value: Any, *, as_text: bool = False) -> bool:
        """Whether the condition seems to be about this value: both are numbers, or one text."""
        if self._number is not None:
            return number(value) is not None
        return self.accepts(value, as_text=as_text) == (self.sign != "!=")


def number(value: Any) -> float | None:
    """None for NaN, and for what is no number. Whole numbers stay exact, as seeds must."""
    if type(value) not in (int, float):
        try:
            text = str(value)
            value = int(text) if text.isdecimal() else float(text)
        except ValueError:
            return None
    return None if type(value) is float and math.isnan(value) else value


def _text(value: Any) -> str:
    text = str(list(value) if isinstance(value, tuple) else value).casefold()
    return "none" if text == "null" else re.sub(r"[\s'\"]", "", text)


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def parse(text: object) -> list[Condition]:
    """All of them must hold."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise InvalidInputError(
            f"A filter is text of up to {MAX_LENGTH:,} characters, such as 'lr<0.01 "
            f"status=finished'; got {text!r:.80}."
        )
    conditions, position = [], 0
    while rest := text[position:].strip():
        if (match := _CONDITION.match(text, position)) is None:
            raise InvalidInputError(
                f"{rest!r:.80} is not a condition. Write a key, one of = != < <= > >= and a "
                "value, as in optimizer.lr<0.01. All conditions must hold: there is no `or`."
            )
        condition = Condition(_unquoted(match[1]), match[2], _unquoted(match[3]))
        if match[3] == condition.value and (sign := re.search(r"[*|]", condition.value)):
            raise InvalidInputError(
                f"{match[0].strip()!r:.80} has a {sign[0]}, but there are no wildcards and no "
                "`or`. Quote the value if you mean that very text."
            )
        if condition.sign[0] in "<>" and number(condition.value) is None:
            raise InvalidInputError(
                f"{match[0].strip()!r} compares with {condition.value!r}, which is no number. "
                "Text takes = and !=."
            )
        conditions.append(condition)
        position = match.end()
    return conditions
