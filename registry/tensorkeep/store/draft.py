"""A checkpoint on its way into the store."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tensorkeep.errors import ConflictError, UnavailableError
from tensorkeep.store import tree
from tensorkeep.store.manifest import BlobRef, Label, Manifest, Tensor
from tensorkeep.store.packs import Pack

T = TypeVar("T")


class ChangedError(ConflictError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The data changed while it was being saved, so nothing was stored. Pause whatever "
            "writes to it, or save a state with background=True, which copies it."
        )


class JobExpiredError(UnavailableError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "A write stalled for so long that it was given up as dead, and it committed nothing. "
            "Try it again."
        )


def again_if_expired(attempt: Callable[[], T]) -> T:
    """A process that was frozen or cut off may have lost its files, but it still has the bytes."""
    try:
        return attempt()
    except JobExpiredError:
        return attempt()


class Content(NamedTuple):
    """The bytes of one blob."""

    size: int
    blocks: Callable[[], Iterable[memoryview]]
    """Yields private memory, BLOCK bytes at a time. Each is valid until the next is drawn."""
    optimizer: bool = False
    steady: bool = True
    """False if its source can change between the pass that hashes and the pass that writes."""
    id: str | None = None
    """Its hash, if that is known. It is then read only to be written, and is checked on the way."""
    expect: Callable[[Sequence["Content"]], None] | None = None
    """Is told of the contents that are written from this one on, so as to fetch them together."""
    base: "Content | None" = None
    """A like blob that the destination may have, so that only the difference need be sent."""
    width: int = 1
    """The bytes of an element, for coding that difference."""


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is not stored yet. The pieces of its tensors index `contents`."""

    tree: tree.Node
    tensors: list[Tensor]
    contents: list[Content]

    def manifest(self, written: "Written", label: Label, created: float | None) -> Manifest:
        when = created or time.time()
        return Manifest(written.job, when, label, self.tree, self.tensors, written.blobs)


class Written(NamedTuple):
    """What one job has made durable, or pinned, for a checkpoint that is not committed yet."""

    job: str
    blobs: list[BlobRef]
    packs: list[Pack]
