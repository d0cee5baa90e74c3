"""What the colours of some pictures mean."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorkeep_dashboard.components import words
from tensorkeep_dashboard.components.markup import Html, muted, tag
from tensorkeep_dashboard.components.pictures import pixels

_LABELS = 24
_NOTES = 3


@dataclass(frozen=True)
class Label:
    value: int
    name: str | None = None


@dataclass(frozen=True)
class Scale:
    """The values at the ends of a colour map. `peak` is the greatest that is shown."""

    name: str
    colour_map: str
    low: float
    high: float
    peak: float = field(default=math.nan, compare=False)


Key = Label | Scale | str


def legend(keys: Iterable[Key]) -> Html:
    """One legend for the keys of any number of pictures, in which each appears once."""
    given = list(keys)
    distinct = list(dict.fromkeys(given))
    labels = sorted((key for key in distinct if isinstance(key, Label)), key=lambda k: k.value)
    notes = [key for key in distinct if isinstance(key, str)]
    scales = (
        _scale(key, [other.peak for other in given if isinstance(other, Scale) and other == key])
        for key in distinct
        if isinstance(key, Scale)
    )
    return tag(
        "div.legend.note",
        *scales,
        tag("div.labels", *map(_label, labels[:_LABELS]), _more(len(labels) - _LABELS, "label")),
        *(tag("div", text) for text in notes[:_NOTES]),
        _more(len(notes) - _NOTES, "such note"),
    )


def _scale(scale: Scale, peaks: list[float]) -> Html:
    peak = max((each for each in peaks if not math.isnan(each)), default=None)
    return tag(
        "div.scale",
        tag("strong", scale.name) if scale.name else None,
        tag("span", words.number(scale.low)),
        tag("img", src=pixels.png(pixels.ramp(scale.colour_map)), alt=""),
        tag("span", words.number(scale.high)),
        None if peak is None else tag("span", f"(here up to {words.number(peak)})"),
    )


def _label(label: Label) -> Html:
    colour = "#{:02x}{:02x}{:02x}".format(*pixels.label_colour(label.value))
    text = label.name or str(label.value).replace("-", "−")
    return tag("span", tag("i", style=f"background:{colour}"), words.clipped(text, 60))


def _more(count: int, noun: str) -> Html | None:
    return muted(f"and {words.counted(count, f'more {noun}')}") if count > 0 else None
