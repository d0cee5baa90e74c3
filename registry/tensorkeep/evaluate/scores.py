"""What scoring a model gives."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

WORST_SAMPLES = 32


@dataclass(frozen=True)
class Scores:
    """Metrics to record on a checkpoint, details as plain JSON values, and arrays to attach."""

    metrics: dict[str, float]
    details: dict[str, Any] | None = None
    arrays: dict[str, NDArray[Any]] | None = None
