"""Running statistics in constant memory."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from tensorkeep.errors import InvalidInputError
from tensorkeep.metrics.values import Pending, Values, gather
from tensorkeep.records import Summary


@dataclass(slots=True)
class _Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, which does not cancel as a raw sum would."""
    low: float = math.inf
    high: float = -math.inf
    last: float = math.nan
    nonfinite: int = 0

    def add(self, value: float, n: int) -> None:
        self.last = value
        if math.isfinite(value):
            self.join(n, value, 0.0, value, value)
        else:
            self.nonfinite += n

    def join(self, count: int, mean: float, squares: float, low: float, high: float) -> None:
        share = count / (self.count + count)
        distance = mean - self.mean
        self.squares += squares + self.count * share * distance * distance
        self.mean += distance * share
        self.count += count
        self.low = low if low < self.low else self.low
        self.high = high if high > self.high else self.high

    def summary(self) -> Summary:
        if not self.count:
            return Summary(0, math.nan, math.nan, math.nan, math.nan, self.last, self.nonfinite)
        std = math.sqrt(self.squares / self.count)
        return Summary(self.count, self.mean, std, self.low, self.high, self.last, self.nonfinite)


class Stats(Mapping[str, Summary]):
    """Count, mean, population std, min, max and last of each metric since the last `reset`."""

    def __init__(self) -> None:
        self._moments: dict[str, _Moments] = {}
        self._waiting: deque[tuple[str, float | Pending, int]] = deque()
        self._lock = threading.RLock()

    def update(self, metrics: Mapping[str, Any], n: int = 1) -> None:
        """Count each value `n` times, as for the mean of a batch of `n`."""
        n = n.item() if hasattr(n, "item") else n
        if not isinstance(n, int | float) or not 0 < n < math.inf:
            raise InvalidInputError(f"`n` is how many samples the values stand for; got {n!r}.")
        self._add(gather(metrics), n)

    def _add(self, values: Values, n: int = 1) -> None:
        self._waiting.extend([(name, value, n) for name, value in values.items()])
        self._settle(wait=False)

    def _settle(self, *, wait: bool = True) -> dict[str, _Moments]:
        with self._lock:
            waiting, moments = self._waiting, self._moments
            while waiting:
                name, value, n = waiting[0]
                if not wait and type(value) is Pending and not value.ready():
                    break
                waiting.popleft()
                (moments.get(name) or moments.setdefault(name, _Moments())).add(float(value), n)
            return moments

    def reset(self) -> None:
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {name: astuple(moments) for name, moments in [*self._settle().items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._waiting.clear()
            self._moments = {name: _Moments(*fields) for name, fields in state.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (), {"_moments": self._settle()}

    def line(self) -> str:
        """Such as `avg_loss: 0.4312, avg_acc: 0.9000`."""
        return ", ".join(
            f"avg_{name}: {s.mean:.4f}" + (f" ({s.nonfinite} not finite)" if s.nonfinite else "")
            for name, s in self.items()
        )

    def reduce(self, group: Any = None) -> "Stats":
        """The statistics of all ranks together. Every rank of the process group must call it."""
        import torch.distributed as dist

        ranks: list[Any] = [self._settle()]
        if dist.is_available() and dist.is_initialized():
            ranks *= dist.get_world_size(group)
            dist.all_gather_object(ranks, self._moments, group)
        whole = Stats()
        for name, part in (item for rank in ranks for item in rank.items()):
            total = whole._moments.setdefault(name, _Moments(last=part.last))
            total.nonfinite += part.nonfinite
            if part.count:
                total.join(part.count, part.mean, part.squares, part.low, part.high)
        return whole

    def __getitem__(self, name: str) -> Summary:
        return self._settle()[name].summary()

    def __iter__(self) -> Iterator[str]:
        return iter([*self._settle()])

    def __len__(self) -> int:
        return len(self._settle())

    def __repr__(self) -> str:
        return f"Stats({self.line()})"
