"""Dice and IoU, averaged as MONAI does with `include_background=False`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.evaluate.masks import IGNORED

MEASURES = ("dice", "iou")


class Overlap:
    """Running sums over samples. A class counts only in those whose truth has it."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.samples = self.ignored_pixels = 0
        """How many samples had some foreground; how many pixels were left out."""
        self.pixels = np.zeros(classes, np.int64)
        self.samples_by_class = np.zeros(classes, np.int64)
        self._sums = np.zeros(len(MEASURES))
        self._sums_by_class = np.zeros((len(MEASURES), classes))

    def add(self, truth: NDArray[Any], prediction: NDArray[Any]) -> dict[str, float] | None:
        """Count one sample, and return its means. None if its truth has no foreground."""
        scored = truth != IGNORED
        truth, prediction = truth[scored], prediction[scored]
        true, predicted, both = (
            np.bincount(each, minlength=self.classes)
            for each in (truth, prediction, truth[truth == prediction])
        )
        self.ignored_pixels += scored.size - truth.size
        self.pixels += true
        present = np.flatnonzero(true[1:]) + 1
        if not len(present):
            return None
        both, total = both[present], (true + predicted)[present]
        values = np.stack([2 * both / total, both / (total - both)])
        self.samples += 1
        self.samples_by_class[present] += 1
        self._sums += values.mean(1)
        self._sums_by_class[:, present] += values
        return dict(zip(MEASURES, values.mean(1).tolist(), strict=True))

    def by_class(self) -> dict[str, list[float | None]]:
        """For each measure, the mean of each class; None for one that never counted."""
        counts = self.samples_by_class.tolist()
        return {
            name: [total / n if n else None for total, n in zip(sums, counts, strict=True)]
            for name, sums in zip(MEASURES, self._sums_by_class.tolist(), strict=True)
        }

    def metrics(self) -> dict[str, float]:
        """A class that never counted is NaN, which also replaces a result from other data."""
        means = zip(MEASURES, (self._sums / self.samples).tolist(), strict=True)
        return {f"eval/{name}": mean for name, mean in means} | {
            f"eval/{name}/{number}": math.nan if value is None else value
            for name, values in self.by_class().items()
            for number, value in enumerate(values[1:], start=1)
        }
