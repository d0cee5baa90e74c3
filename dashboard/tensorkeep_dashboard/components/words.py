"""Numbers, shapes and times, spelled for people to read."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import tensorkeep as tk

MAX_TEXT = 2000


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    return f"{value:,.1f}".removesuffix(".0") if 999.95 <= abs(value) < 1e10 else f"{value:.4g}"


def numbers(values: Mapping[str, float]) -> dict[str, str]:
    return {name: number(value) for name, value in values.items()}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape(sizes: Sequence[int] | None) -> str:
    return "null" if sizes is None else "×".join(map(str, sizes)) or "scalar"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(then: datetime) -> str:
    seconds = (datetime.now(UTC) - then).total_seconds()
    return "just now" if seconds < 10 else f"{duration(seconds)} ago"


def moment(then: datetime) -> str:
    return f"{then.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def quoted(text: str) -> str:
    """Spell text as a Python string literal."""
    return json.dumps(text, ensure_ascii=False)


def clipped(value: object, limit: int = MAX_TEXT) -> str:
    text = str(value)
    return text if len(text) <= limit else f"{text[:limit]}…"


def step(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def checkpoint(saved: tk.Checkpoint) -> str:
    return f"step {saved.step:,} · {saved.id[-6:]}"
