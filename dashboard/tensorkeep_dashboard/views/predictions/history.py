"""The attachments of one name in one run, in the order of their steps."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import tensorkeep as tk

_OVERVIEW = 8
_OVERVIEW_BYTES = 200 * 10**6


@dataclass(frozen=True)
class History:
    """`attachments` has at least one, and each has a step. Those of one step are oldest first."""

    attachments: Sequence[tk.Attachment]

    @property
    def first(self) -> tk.Attachment:
        return self.attachments[0]

    @cached_property
    def by_id(self) -> dict[str, tk.Attachment]:
        return {each.id: each for each in self.attachments}

    @cached_property
    def labels(self) -> dict[str, str]:
        """A distinct label for each id, though a resume may have logged a step again."""
        totals, seen, labels = Counter(map(_step, self.attachments)), Counter[int](), {}
        for each in self.attachments:
            step = _step(each)
            seen[step] += 1
            which = f" ({seen[step]}/{totals[step]})" if totals[step] > 1 else ""
            labels[each.id] = f"{step:,}{which}"
        return labels

    def at(self, step: float | None) -> tk.Attachment:
        """The newest at that step or before it, else the first. For None, the last to be logged."""
        if step is None:  # A resume may have abandoned a higher step.
            return max(reversed(self.attachments), key=lambda each: each.created)
        return self.attachments[max(bisect_right(self.attachments, step, key=_step) - 1, 0)]

    def overview(self) -> list[tk.Attachment]:
        """Evenly spaced ones from the first to the last, as many as are quick to fetch."""
        last = len(self.attachments) - 1
        for count in range(_OVERVIEW, 1, -1):
            places = sorted({round(last * i / (count - 1)) for i in range(count)})
            chosen = [self.attachments[place] for place in places]
            if sum(each.size for each in chosen) <= _OVERVIEW_BYTES:
                return chosen
        return []


def histories(attached: Iterable[tk.Attachment]) -> dict[str, History]:
    """By name, from a listing of one run. The name that has the most steps comes first."""
    named = defaultdict(list)
    for each in attached:
        if each.samples and each.step is not None:
            named[each.name].append(each)
    names = sorted(named, key=lambda name: (name == "eval/worst", -len(named[name]), name))
    return {name: History(sorted(named[name], key=_step)) for name in names}


def _step(attachment: tk.Attachment) -> int:
    return attachment.step or 0
