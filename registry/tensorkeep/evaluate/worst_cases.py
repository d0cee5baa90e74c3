"""Keep the samples with the lowest Dice, and attach them to the checkpoint's run."""

import logging
import time
from bisect import insort
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.backend.interface import Backend, RunHandle
from tensorkeep.backend.leases import holding
from tensorkeep.errors import ConflictError, TensorkeepError
from tensorkeep.evaluate.scores import WORST_SAMPLES
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Target
from tensorkeep.store.layout import new_id
from tensorkeep.transfer.attachments import draft_of_arrays

log = logging.getLogger("tensorkeep")

ATTACHMENT = "eval/worst"
MAX_PICTURES = 8
MAX_BYTES = 128 << 20
"""Of the pictures, before compression. The worst one is kept whatever its size."""
_LOCK_SECONDS = 5


@dataclass(order=True)
class _Case:
    dice: float
    index: int
    iou: float
    size: int
    pictures: dict[str, NDArray[Any]] = field(compare=False)


class WorstCases:
    def __init__(self) -> None:
        self._cases: list[_Case] = []

    def offer(self, index: int, dice: float, iou: float, **pictures: NDArray[Any]) -> None:
        size = sum(each.nbytes for each in pictures.values())
        insort(self._cases, _Case(dice, index, iou, size, pictures))
        del self._cases[WORST_SAMPLES:]
        total = 0
        for rank, case in enumerate(self._cases):
            total += case.size
            if rank >= MAX_PICTURES or (rank and total > MAX_BYTES):
                case.pictures = {}

    def listed(self) -> list[dict[str, float]]:
        return [{"index": c.index, "dice": c.dice, "iou": c.iou} for c in self._cases]

    def arrays(self) -> dict[str, NDArray[Any]]:
        """A group for each sample, since scans differ in size. The worst is group 0."""
        return {
            f"{rank}/{name}": np.asarray(value)
            for rank, case in enumerate(self._cases)
            if case.pictures
            for name, value in {**case.pictures, "dice": case.dice, "index": case.index}.items()
        }


def attach(backend: Backend, checkpoint: Checkpoint, arrays: dict[str, NDArray[Any]]) -> str | None:
    """Store them at the checkpoint's step, and return the attachment's id.

    A failure is only a warning, since the scores matter more: an `evaluate` token may record
    those, but may not write to a run.
    """
    try:
        run = _handle(backend, checkpoint)
        label = run.label(checkpoint.step, {}, ATTACHMENT)
        return backend.bytes.save(run, draft_of_arrays(arrays), label, None).id
    except TensorkeepError as error:
        log.warning("The pictures of the worst samples of %s are not kept. %s", checkpoint, error)
        return None


def _handle(backend: Backend, checkpoint: Checkpoint) -> RunHandle:
    """An import's handle, which writes to a run without taking it from its training."""

    def start() -> RunHandle:
        now = backend.checkpoints.get(checkpoint.ref)  # It may have been renamed meanwhile.
        run = backend.runs.start_import(hold, Target(now.project, now.run), {}, time.time())
        with holding(backend.holds, hold):
            return run

    hold, deadline = new_id(), time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConflictError):  # Another watcher has the import's lock for a moment.
            return start()
        time.sleep(0.05)
    return start()
