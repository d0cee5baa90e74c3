"""Guesses which field is the input, which the label and which the prediction."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

SCORES = r"logits?|probs?|probas?|probabilit\w+"
_PREDICTION = (
    rf"y?pred\w*|out(puts?)?|y?hat|{SCORES}|generat\w+|recon\w*|completions?|responses?"
    r"|hypothes[ie]s|forecasts?|estimates?"
)
_LABEL = r"labels?|targets?|(ground)?truths?|gt|y?true|y|references?|answers?|expected"
_INPUT = r"images?|imgs?|inputs?|x|scans?|volumes?|texts?|prompts?|questions?|sources?|src"
_MASK = r"masks?|seg|segmentations?"
_IDENTIFIER = r"ids?|index|idx|names?|paths?|file(name)?s?"


class Roles(NamedTuple):
    """The names of fields; empty for none."""

    input: str
    label: str
    prediction: str


def guess(shapes: Mapping[str, tuple[int, ...]], changing: Collection[str]) -> Roles:
    """Goes by the names, then by which fields are `changing` from step to step, then by size."""
    free = sorted(shapes, key=lambda name: -math.prod(shapes[name]))

    def named(words: str) -> list[str]:
        return [name for name in free if has_word(name, words)]

    def take(*choices: list[str]) -> str:
        """The first of the first list that has any. The others of that list get no other role."""
        names = next(filter(None, choices), [""])
        free[:] = [name for name in free if name not in names]
        return names[0]

    def rank(name: str) -> tuple[bool, bool]:
        # A classifier's scores say more than its answer, but a mask is clearer than its scores.
        one_axis = sum(size > 1 for size in shapes[name]) == 1
        return not (one_axis and has_word(name, SCORES)), has_word(name, SCORES)

    prediction = take(sorted(named(_PREDICTION), key=rank))
    label = take(named(_LABEL))
    take([name for name in named(_IDENTIFIER) if not shapes[name]])
    source = take([name for name in named(_INPUT) if name not in named(_MASK)])
    prediction = prediction or take(
        [name for name in free if name in changing][:1], named(_MASK)[:1], free[-1:]
    )
    label = label or take(named(_MASK))
    source = source or take([name for name in free if shapes[name]])
    return Roles(source, label, prediction)


def has_word(name: str, words: str) -> bool:
    """Whether the pattern `words` matches a word of a name such as `val/predMask`."""
    parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(re.fullmatch(words, part, re.IGNORECASE) for part in parts)
