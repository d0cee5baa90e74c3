"""Conditions on config values, as typed: `optimizer.lr<0.01 model=resnet18`."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorkeep as tk

_CONDITION = re.compile(
    r"""\s*([^\s=!<>,]+)\s*(==|!=|<=|>=|=|<|>)\s*("[^"]*"|'[^']*'|\[[^\]]*\]|[^\s,]+)[\s,]*"""
    r"(?:and\s)?",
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
    """One comparison. `key` is a dotted key or its end, so `lr` also matches `optimizer.lr`."""

    key: str
    sign: str
    value: str

    def holds(self, config: Mapping[Any, Any]) -> bool:
        values = (
            value
            for key, value in tk.flatten_config(config).items()
            if f".{key}".endswith(f".{self.key}")
        )
        return any(map(self._accepts, values))

    def _accepts(self, value: Any) -> bool:
        compare = _COMPARE[self.sign]
        try:
            return compare(float(str(value)), float(self.value))
        except ValueError:
            return self.sign[0] in "=!" and compare(_text(value), _text(self.value))


def parse(text: str) -> list[Condition]:
    conditions, position = [], 0
    while text[position:].strip():
        match = _CONDITION.match(text, position)
        if match is None:
            raise tk.InvalidInputError(
                f"{text[position:].strip()!r} is not a condition. Write a key, one of"
                " = != < <= > >= and a value, as in optimizer.lr<0.01."
            )
        conditions.append(Condition(match[1], match[2], match[3].strip("\"'")))
        position = match.end()
    return conditions


def _text(value: Any) -> str:
    text = str(list(value) if isinstance(value, tuple) else value).casefold()
    return "none" if text == "null" else re.sub(r"[\s'\"]", "", text)
