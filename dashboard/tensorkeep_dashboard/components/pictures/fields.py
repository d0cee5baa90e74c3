"""A dataset, or one sample's part of it, and the views that suit its shape and type."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorkeep as tk
from tensorkeep_dashboard.components.pictures.pixels import MAX_POINTS

Index = tuple[int | slice, ...]

_MAX_ADJACENCY = 2000
MASK_WORDS = ("mask", "label", "seg", "truth", "gt", "annot", "instance", "region")
HEAT_WORDS = ("heat", "prob", "score", "atten", "salien", "uncertain", "density", "gradcam")
_IMAGE_WORDS = ("image", "img", "raw", "input", "photo", "rgb", "scan", "volume")


@dataclass(frozen=True, eq=False)
class Field:
    """A dataset, or the part of it at the leading indices `place`.

    Fields are equal until their file is written again, so they can be keys of a cache.
    """

    file: tk.Inspector
    name: str
    node: tk.Node
    place: tuple[int, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self.version == other.version

    def __hash__(self) -> int:
        return hash(self.version)

    @cached_property
    def version(self) -> tuple[object, ...]:
        # A file that links lead into may change unseen, so nothing is believed for over a minute.
        file, minute = self.file.path.stat(), time.monotonic() // 60
        return (
            self.file.path,
            file.st_mtime_ns,
            file.st_size,
            minute,
            self.node.path,
            self.place,
            self.name,
        )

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

    @property
    def are_points(self) -> bool:
        readable = self.node.numeric and not self.node.problem
        return readable and self.shape[1:] == (2,) and self.shape[0] <= MAX_POINTS

    def connects(self, points: "Field") -> bool:
        """Whether it has the shape of an adjacency matrix of `points`."""
        count = points.shape[0]
        readable = self.node.numeric and not self.node.problem and self.name != points.name
        return readable and self.shape == (count, count) and count <= _MAX_ADJACENCY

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

    def statistics(self, axis: int | None = None, position: int = 0) -> tk.Statistics:
        """Of all values, or of those at one position on an axis."""
        return _statistics(self, axis, position)


@lru_cache(maxsize=64)
def _statistics(field: Field, axis: int | None, position: int) -> tk.Statistics:
    index: Index = () if axis is None else (*[slice(None)] * axis, position)
    return field.file.statistics(field.node.path, field.place + index)


def sample_fields(file: tk.Inspector, sample: tk.Sample) -> dict[str, Field]:
    places = {
        **sample.fields,
        **{k: v for k, v in sample.related.items() if k not in sample.fields},
    }
    return {name: Field(file, name, *where) for name, where in places.items()}


def main_field(fields: Iterable[Field]) -> Field:
    """The field that the others most likely describe: an image, by its name or else its size."""

    def rank(field: Field) -> tuple[bool, bool, bool, int]:
        derived = field.named(*MASK_WORDS, *HEAT_WORDS, "pred")
        return field.views[:1] == ("image",), not derived, field.named(*_IMAGE_WORDS), field.size

    return max(fields, key=rank)
