"""How many bytes remain as checkpoints go, given the blobs that they share."""

from collections import Counter
from collections.abc import Mapping, Sequence


class Ledger:
    """Counts the holders of each blob, so that `total` is what the remaining checkpoints need.

    Args:
        parts: The blobs of each checkpoint, by its id and whether they hold optimizer state.
        stored: The bytes of each blob.
    """

    def __init__(
        self, parts: Mapping[tuple[str, bool], Sequence[str]], stored: Mapping[str, int]
    ) -> None:
        self._parts = dict(parts)
        self._stored = stored
        self._holders = Counter(blob for blobs in parts.values() for blob in blobs)
        self.total = sum(stored[blob] for blob in self._holders)

    def slim(self, checkpoint_id: str) -> None:
        self._release(checkpoint_id, optimizer=True)

    def remove(self, checkpoint_id: str) -> None:
        self._release(checkpoint_id, optimizer=True)
        self._release(checkpoint_id, optimizer=False)

    def _release(self, checkpoint_id: str, *, optimizer: bool) -> None:
        for blob in self._parts.pop((checkpoint_id, optimizer), ()):
            self._holders[blob] -= 1
            if not self._holders[blob]:
                self.total -= self._stored[blob]
