"""`samples_last`: which of a run's attachments go."""

from collections import Counter
from collections.abc import Collection, Sequence

from tensorkeep.records import Attachment, Discard


def surplus(attached: Sequence[Attachment], steps: Collection[int], count: int) -> list[Discard]:
    """`attached` is oldest first, and `steps` are those of the checkpoints that stay."""
    left, found = Counter(each.name for each in attached), []
    for each in attached:
        if left[each.name] > count and each.step not in steps:
            found.append(Discard(each, f"older than samples_last={count}"))
        left[each.name] -= 1
    return found
