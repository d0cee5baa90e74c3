"""One sample as one attachment holds it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, words
from tensorkeep_dashboard.views.predictions.history import History
from tensorkeep_dashboard.views.predictions.roles import Roles, guess

_GLIMPSED_SIDE = 48


@dataclass(frozen=True)
class Moment:
    """A sample at a step.

    Attributes:
        step: The step in words, which tell two attachments of one step apart.
        count: How many samples the attachment has.
        problem: Why there are no fields.
        borrowed: The step of each field that was taken from another.
    """

    attachment: tk.Attachment
    step: str
    count: int = 0
    fields: Mapping[str, pictures.Field] = field(default_factory=dict)
    problem: str | None = None
    borrowed: Mapping[str, str] = field(default_factory=dict)


class Reader:
    """Reads a history's samples. Its files stay open until `stack` closes."""

    def __init__(self, registry: tk.Registry, history: History, stack: ExitStack) -> None:
        self.history = history
        self._registry, self._stack = registry, stack
        self._files: dict[str, tk.Inspector] = {}

    def moment(self, attachment: tk.Attachment, index: int) -> Moment:
        moment = Moment(attachment, f"step {self.history.labels[attachment.id]}")
        try:
            file = self._open(attachment)
            moment = replace(moment, count=file.sample_count())
            if index >= moment.count:
                return replace(moment, problem=f"It has {words.counted(moment.count, 'sample')}.")
            return replace(moment, fields=pictures.sample_fields(file, file.sample(index)))
        except tk.TensorkeepError as error:
            return replace(moment, problem=str(error))

    def completed(self, attachment: tk.Attachment, index: int, roles: Roles) -> Moment:
        """With the input and the label of the first step, where they were logged only once."""
        moment, first = self.moment(attachment, index), self.moment(self.history.first, index)
        lacking = {roles.input, roles.label} & first.fields.keys() - moment.fields.keys()
        if not moment.fields or first.count != moment.count:
            return moment
        fields = {name: first.fields[name] for name in lacking} | dict(moment.fields)
        return replace(moment, fields=fields, borrowed=dict.fromkeys(lacking, first.step))

    def _open(self, attachment: tk.Attachment) -> tk.Inspector:
        if attachment.id not in self._files:
            file = tk.Inspector(self._registry.attachment_path(attachment))
            self._files[attachment.id] = self._stack.enter_context(file)
        return self._files[attachment.id]


def likely_roles(*moments: Moment) -> Roles:
    """From one sample at several steps, the earliest first."""
    earliest = {name: each for moment in moments[::-1] for name, each in moment.fields.items()}
    latest = {name: each for moment in moments for name, each in moment.fields.items()}
    changing = [name for name in latest if differ(earliest[name], latest[name])]
    return guess({name: each.shape for name, each in latest.items()}, changing)


def differ(a: pictures.Field | None, b: pictures.Field | None) -> bool:
    """Whether both are there, and hold other values."""
    if a is None or b is None or a == b or not (a.views and b.views):
        return False
    if a.shape != b.shape:
        return True
    numeric = a.node.numeric and b.node.numeric
    return not np.array_equal(glimpse(a), glimpse(b), equal_nan=numeric)


def glimpse(array: pictures.Field) -> NDArray[Any]:
    """All of an ordinary sample, and the centre of a large one."""
    if array.size <= 2**18:
        return array.read()
    starts = (max(size - _GLIMPSED_SIDE, 0) // 2 for size in array.shape)
    return array.read(tuple(slice(start, start + _GLIMPSED_SIDE) for start in starts))
