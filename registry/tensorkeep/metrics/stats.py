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
from tensorkeep.signals import postponed

_BATCH = 64
"""Updates that are counted together, so that most of them cost one append."""


@dataclass(slots=True)
class _Moments:
    """One metric's running totals. The order of the fields is stored, by `Stats.state_dict`."""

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
        """Merge in the totals of other finite values."""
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
    """Running statistics of metrics, in constant memory.

    It maps each metric's name to a `Summary` of its values since the last `reset`. `Run.stats` is
    one, which `Run.log` updates.

    Example:
        stats = tk.Stats()
        stats.update({"loss": 0.5}, n=32)
        stats.update({"loss": 0.25}, n=8)
        stats["loss"].mean  # 0.45
    """

    def __init__(self) -> None:
        self._moments: dict[str, _Moments] = {}
        self._waiting: deque[tuple[Values, int]] = deque()
        self._lock = threading.RLock()

    def update(self, metrics: Mapping[str, Any], n: int = 1) -> None:
        """Add a value to each of some metrics. This does not wait for a GPU.

        Args:
            metrics: Numbers, vectors or nested dicts of them, by name, as for `Run.log`.
            n: How many times each value counts, such as the size of the batch that it averages.

        Raises:
            InvalidInputError: A name or a value cannot be used, or `n` is not a positive number.
        """
        n = n.item() if hasattr(n, "item") else n
        if not isinstance(n, int | float) or not 0 < n < math.inf:
            raise InvalidInputError(f"`n` is how many samples the values stand for; got {n!r}.")
        self._add(gather(metrics), n)

    def _add(self, values: Values, n: int = 1) -> None:
        self._waiting.append((values, n))
        if len(self._waiting) >= _BATCH:
            self._settle(wait=False)

    @postponed()
    def _settle(self, *, wait: bool = True) -> dict[str, _Moments]:
        """Count the waiting updates. Without `wait`, stop at the first that is still on a GPU."""
        with self._lock:
            waiting, moments = self._waiting, self._moments
            while waiting:
                values, n = waiting[0]
                if not wait and any(type(v) is Pending and not v.ready() for v in values.values()):
                    break
                waiting.popleft()
                for name, value in values.items():
                    (moments.get(name) or moments.setdefault(name, _Moments())).add(float(value), n)
            return moments

    def reset(self) -> None:
        """Forget every metric, as at the start of an epoch."""
        self.load_state_dict({})

    @postponed()
    def state_dict(self) -> dict[str, Any]:
        """Give the totals, so that a `Stats` can be part of the state in `Run.save`.

        Returns:
            Each metric's totals as plain numbers, for `load_state_dict`.
        """
        return {name: astuple(moments) for name, moments in [*self._settle().items()]}

    @postponed()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all totals with saved ones.

        Args:
            state: What `state_dict` returned.
        """
        with self._lock:
            self._waiting.clear()
            self._moments = {name: _Moments(*fields) for name, fields in state.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (), {"_moments": self._settle()}

    def line(self) -> str:
        """Format the means for a log or a progress bar.

        Returns:
            Text such as `"avg_loss: 0.4312, avg_acc: 0.9000"`. It also counts the values that
            were not finite, if there were any.
        """
        return ", ".join(
            f"avg_{name}: {s.mean:.4f}" + (f" ({s.nonfinite} not finite)" if s.nonfinite else "")
            for name, s in self.items()
        )

    def reduce(self, group: Any = None) -> "Stats":
        """Combine the statistics of all ranks. Every rank of the group must call this.

        Args:
            group: A `torch.distributed` process group. By default all ranks.

        Returns:
            A new `Stats` of all their values, where `last` is from the first rank that has the
            metric. Without `torch.distributed` set up, it is a copy of this one.
        """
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

    @postponed()
    def __getitem__(self, name: str) -> Summary:
        return self._settle()[name].summary()

    def __iter__(self) -> Iterator[str]:
        return iter([*self._settle()])

    def __len__(self) -> int:
        return len(self._settle())

    def __repr__(self) -> str:
        return f"Stats({self.line()})"
