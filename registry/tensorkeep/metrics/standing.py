"""What a run is filtered and ranked by, for one metric."""

import math
from typing import Literal, NamedTuple


class Standing(NamedTuple):
    """The last value, and the least and greatest finite ones. Each is None if there is none."""

    last: float | None = None
    low: float | None = None
    high: float | None = None

    def best(self, direction: Literal["min", "max"]) -> float | None:
        return self.low if direction == "min" else self.high

    def with_result(self, value: float) -> "Standing":
        """Count in a result, which is the last value only if there is no other."""
        known = [x for x in (self.low, self.high, value) if x is not None and math.isfinite(x)]
        last = value if self.last is None else self.last
        return Standing(last, min(known, default=None), max(known, default=None))
