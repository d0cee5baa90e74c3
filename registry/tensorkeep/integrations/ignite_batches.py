"""Resuming an Ignite engine with the batches that it had still to see."""

from collections.abc import Iterator
from typing import Any

from ignite.engine import DeterministicEngine, Engine
from torch.utils.data import DataLoader, IterableDataset

from tensorkeep.integrations import generators


class Pass:
    """The engine's present pass over its loader, which need not begin or end with an epoch.

    Ignite would start a new pass on a resume. A loader takes its order and its workers' seeds from
    random generators, when its iterator is made or at the first batch. With the generators of those
    two moments, it can be brought to where it was.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._iterator: Iterator[Any] | None = None
        self._start: dict[str, Any] = {}
        self._drawn = 0
        self._make_iterator = engine._setup_dataloader_iter
        vars(engine)["_setup_dataloader_iter"] = self._begin

    def _begin(self) -> None:
        self._start, self._drawn = {"iter": generators.snapshot(self._engine.state.dataloader)}, 0
        self._make_iterator()
        self._iterator = self._engine._dataloader_iter

    def before_batch(self) -> None:
        if not self._drawn:
            self._start["first"] = generators.snapshot(self._engine.state.dataloader)

    def after_batch(self) -> None:
        self._drawn += 1

    def position(self) -> dict[str, Any] | None:
        """What `replay` needs; None if a resume is to leave the loader to the engine."""
        engine, loader = self._engine, self._engine.state.dataloader
        if isinstance(engine, DeterministicEngine):  # It seeds and skips by itself.
            return None
        # Data of no length may be endless, and would take ever longer to replay.
        length = None if loader is None else engine._get_data_length(loader)
        iterator = self._iterator
        if length is None or iterator is None or iterator is not engine._dataloader_iter:
            return None
        if self._drawn < length:
            return self._start | {"drawn": self._drawn}
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            # A RandomSampler draws once more as it ends, which the engine would leave until later.
            next(iterator, None)
        return None

    def replay(self, position: dict[str, Any]) -> None:
        """Load and discard the batches that were done. The generators end as they were."""
        loader = self._engine.state.dataloader
        now = generators.snapshot(loader)
        generators.rewind(loader, position["iter"])
        self._begin()
        assert self._iterator is not None
        if "first" in position:
            generators.rewind(loader, position["first"])
        for _ in range(position["drawn"]):
            next(self._iterator, None)
        generators.rewind(loader, now)
        self._start, self._drawn = dict(position), position["drawn"]
