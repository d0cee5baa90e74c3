"""A dataset, or one sample's part of it, and the views that suit its shape and type."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorkeep as tk

Index = tuple[int | slice, ...]

MASK_WORDS = ("mask", "label", "seg", "truth", "gt", "annot", "instance")
HEAT_WORDS = ("heat", "prob", "score", "atten", "salien", "uncertain", "density", "gradcam")
_IMAGE_WORDS = ("image", "img", "raw", "input", "photo", "rgb", "scan", "volume")


@dataclass(frozen=True)
class Field:
    """A dataset, or the part of it at the leading indices `place`."""

    file: tk.Inspector
    name: str
    node: tk.Node
    place: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.node.shape or ())[len(self.place) :]

    @property
    def size(self) -> int:
        return 0 if self.node.shape is None else math.prod(self.shape)

    @property
    def views(self) -> tuple[str, ...]:
        """The views that can show it, the most suitable first."""
        if self.node.problem or not self.size:
            return ()
        if self.size == 1:
            return ("text",)
        if not self.node.numeric:
            return ("table",)
        long = [size for size in self.shape if size > 1]
        if len(long) == 1:
            return ("table", "line") if self.node.labels or long[0] < 5 else ("line", "table")
        if len(self.shape) == 2 and min(self.shape) < 5:
            return ("table", "line", "image")
        return ("image", "line", "table")

    def named(self, *starts: str) -> bool:
        """Whether a word of its name begins with one of these, as `label` does in `gt_labels`."""
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name)
        return any(word.lower().startswith(starts) for word in words)

    def read(self, index: Index = ()) -> NDArray[Any]:
        return self.file.read(self.node.path, self.place + index)

    def only_value(self) -> Any:
        return self.read((0,) * len(self.shape))[()]

    def numbers(self, index: Index = ()) -> NDArray[np.float64]:
        """Real values, with NaN wherever there is no data."""
        raw = self.read(index)
        values = (np.abs(raw) if raw.dtype.kind == "c" else raw).astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        if self.node.fill is not None:
            values[raw == self.node.fill] = np.nan
        return values

    def statistics(self) -> tk.Statistics:
        return self.file.statistics(self.node.path, self.place)


def sample_fields(file: tk.Inspector, sample: tk.Sample) -> dict[str, Field]:
    return {name: Field(file, name, *where) for name, where in sample.fields.items()}


def main_field(fields: Iterable[Field]) -> Field:
    """The field that the others most likely describe: an image, by its name or else its size."""

    def rank(field: Field) -> tuple[bool, bool, bool, int]:
        derived = field.named(*MASK_WORDS, *HEAT_WORDS, "pred")
        return field.views[:1] == ("image",), not derived, field.named(*_IMAGE_WORDS), field.size

    return max(fields, key=rank)
