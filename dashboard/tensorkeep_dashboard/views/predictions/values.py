"""A prediction that is not a picture, set against its label: a class, scores, a number or text."""

import base64
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep_dashboard.components import words
from tensorkeep_dashboard.components.markup import Html, bar, chip, concat, muted, tag
from tensorkeep_dashboard.views.predictions.roles import SCORES, has_word

Array = NDArray[Any]
_TOP_CLASSES = 5
_LISTED = 12
_LINE_STRETCHES = 300
_BRIEF_TEXT = 120


def plain(value: Array, classes: Sequence[str] = (), *, brief: bool = False) -> Html:
    """A value on its own. `classes` names whole numbers."""
    value = value.squeeze()
    if value.ndim == 0 and _is_numeric(value):
        return tag("div.value", _spelled(value, classes))
    if value.ndim == 1 and classes and len(classes) == len(value) and _is_hot(value):
        return tag("div.value", ", ".join(compress(classes, value)) or "none")
    if value.ndim == 1 and _is_numeric(value) and len(value) > _LISTED:
        return _lines(value, None, brief)
    return tag("div.text", as_text(value, _BRIEF_TEXT if brief else words.MAX_TEXT))


def as_text(value: Array, limit: int) -> str:
    if value.ndim == 0:
        return words.clipped(_spelled(value) if _is_numeric(value) else value[()], limit)
    if value.ndim == 1:
        items = (as_text(value[i, ...], limit) for i in range(min(len(value), limit)))
        return words.clipped(", ".join(items), limit)
    return words.clipped(np.array2string(value, precision=4, threshold=200), limit)


def judged(
    name: str, prediction: Array, label: Array | None, classes: Sequence[str], *, brief: bool
) -> Html:
    """The field `name`, set against its label. `brief` is for thumbnails."""
    prediction, label = prediction.squeeze(), None if label is None else label.squeeze()
    if prediction.dtype.kind == "f" and prediction.ndim < 2:
        scores, named = prediction.astype(float), has_word(name, SCORES)
        logits = has_word(name, "logits?") or not 0 <= scores.min() <= scores.max() <= 1
        if named and not scores.ndim:  # A binary classifier gives the score of class 1 alone.
            scores = np.array([0 if logits else 1 - scores, scores])
        names = classes if len(classes) == scores.size else ()
        true = _true_classes(label, scores.size, names)
        if scores.ndim and (true is not None or named or (names and label is None)):
            return _scores(scores, true, names, logits=logits, brief=brief)
    if label is None or label.shape != prediction.shape or prediction.ndim > 1:
        return plain(prediction, classes, brief=brief)
    if prediction.ndim:
        numeric = _is_numeric(prediction) and _is_numeric(label) and len(label)
        return _vector(prediction, label, brief) if numeric else plain(prediction, brief=brief)
    if _is_numeric(prediction) and _is_numeric(label):
        if prediction.dtype.kind == "f":
            error = words.number(float(prediction) - float(label))
            return concat(plain(prediction), tag("div.note", f"{error} from the label"))
        return _verdict(_spelled(prediction, classes), bool(prediction == label))
    said, true_text = (_spelled(each, classes) for each in (prediction, label))
    if _is_numeric(prediction) != _is_numeric(label):
        return _verdict(said, said == true_text if {said, true_text} <= {*classes} else None)
    if {said, true_text} <= {*classes} or re.fullmatch(r"\w{,30}", said + true_text):
        return _verdict(said, said == true_text)
    return _text(said, true_text, _BRIEF_TEXT if brief else words.MAX_TEXT)


def _is_numeric(value: Array) -> bool:
    return value.dtype.kind in "biuf"


def _is_hot(value: Array) -> bool:
    return _is_numeric(value) and bool(np.isin(value, (0, 1)).all())


def _spelled(value: Array, classes: Sequence[str] = ()) -> str:
    item = value.item()
    if isinstance(item, float):
        return words.number(item)
    return classes[item] if isinstance(item, int) and 0 <= item < len(classes) else str(item)


def _verdict(text: str, right: bool | None) -> Html:
    mark = None if right is None else chip("right", "good") if right else chip("wrong", "bad")
    return tag("div.verdict", tag("span.value", words.clipped(text, _BRIEF_TEXT)), mark)


def _true_classes(label: Array | None, count: int, names: Sequence[str]) -> list[int] | None:
    """The classes that a number, a name or a vector of 0 and 1 stands for; None if it is none."""
    if label is None:
        return None
    if label.shape == (count,) and _is_hot(label):
        return [int(each) for each in np.flatnonzero(label)]
    item = None if label.ndim else label.item()
    if isinstance(item, int | float) and float(item).is_integer() and 0 <= item < count:
        return [int(item)]
    return [names.index(item)] if isinstance(item, str) and item in names else None


def _scores(
    scores: Array, true: list[int] | None, names: Sequence[str], *, logits: bool, brief: bool
) -> Html:
    if not np.isfinite(scores.max()):
        return concat(tag("div.value", words.number(scores.max())), muted("among the scores"))
    independent = not logits and abs(scores.sum() - 1) > 0.02
    several = independent or (true is not None and len(true) != 1)
    chances, how = _probabilities(scores, several) if logits else (scores, "")
    order = [int(each) for each in np.argsort(-scores, kind="stable")]

    def name(number: int) -> str:
        return names[number] if names else str(number)

    if several:
        said = [int(each) for each in np.flatnonzero(chances >= 0.5)]
        how += " Classes count from 50%."
    else:
        said = order[:1]
    text = ", ".join(map(name, said)) or "none"
    verdict = _verdict(text, None if true is None else said == true)
    if brief:
        return concat(verdict, None if several else muted(f"{chances[order[0]]:.1%}"))
    wanted = {*order[:_TOP_CLASSES], *(true or [])[:_LISTED]}
    rows = [
        tag(
            "tr",
            tag("th", name(number), " ", chip("label") if number in (true or ()) else None),
            tag("td", bar(chances[number])),
            tag("td", f"{chances[number]:.1%}", title=f"Logged: {scores[number]:g}"),
        )
        for number in order
        if number in wanted
    ]
    cut = f"{len(rows)} of {len(scores):,} classes." if len(rows) < len(scores) else ""
    return concat(verdict, tag("table.scores", *rows), tag("div.note", cut, how))


def _probabilities(scores: Array, several: bool) -> tuple[Array, str]:
    """The probabilities, and a sentence on how they were made from the scores."""
    if several:
        return (1 + np.tanh(scores / 2)) / 2, " The sigmoid of each logged score."
    powers = np.exp(scores - scores.max())
    return powers / powers.sum(), " The softmax of the logged scores."


def _vector(prediction: Array, label: Array, brief: bool) -> Html:
    if prediction.dtype.kind == "f" or label.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            error = np.abs(prediction.astype(float) - label).mean()
        summary = f"mean absolute error {words.number(error)}"
    else:
        summary = f"{np.count_nonzero(prediction == label):,} of {len(label):,} equal the label"
    shown = (
        _lines(prediction, label, brief) if len(label) > _LISTED else plain(prediction, brief=brief)
    )
    return concat(shown, tag("div.note", summary))


def _lines(values: Array, label: Array | None, brief: bool) -> Html:
    """A line over its label's gray one. It keeps each stretch's extremes, and breaks at a NaN."""
    curves = [each.astype(float) for each in (label, values) if each is not None]
    finite = np.concatenate([each[np.isfinite(each)] for each in curves])
    if not len(finite):
        return muted(f"None of its {len(values):,} values is finite.")
    low, high, paths = finite.min(), finite.max(), ""
    for curve, colour in zip(curves[::-1], ("#6c6ff0", "#939bb4"), strict=False):
        stretches = np.array_split(np.arange(len(curve)), min(len(curve), _LINE_STRETCHES))
        kept = sorted({i for s in stretches for i in (s[curve[s].argmin()], s[curve[s].argmax()])})
        path, pen = "", "M"
        for i in kept:
            x, y = 300 * i / (len(curve) - 1), 116 - 112 * (curve[i] - low) / (high - low or 1)
            path, pen = (f"{path}{pen}{x:.1f} {y:.1f}", "L") if np.isfinite(y) else (path, "M")
        paths = f'<path d="{path}" stroke="{colour}" stroke-width="{4 if brief else 1.3}"/>{paths}'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 300 120" fill="none">{paths}</svg>'
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    about = f"{len(values):,} values; the axis spans {words.number(low)} to {words.number(high)}"
    caption = None if brief else tag("div.note", about, "" if label is None else "; label in gray")
    return concat(tag("img.lines", src=source, alt=about), caption)


def _text(said: str, true: str, limit: int) -> Html:
    """The prediction, with the words marked that differ from the label's."""
    ours, theirs = (re.findall(r"\w+|\W", words.clipped(each, limit)) for each in (said, true))
    changes = SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes()
    parts = (
        "".join(ours[start:stop]) if change == "equal" else tag("mark", "".join(ours[start:stop]))
        for change, _, _, start, stop in changes
        if stop > start
    )
    mark = chip("equal", "good") if said == true else chip("differs", "warn")
    return concat(tag("div.text", *parts), tag("div", mark))
