"""The weighted mean of stored tensors, in float64 and in pieces of a fixed size."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkeep.store.manifest import Tensor
from tensorkeep.store.packs import BLOCK
from tensorkeep.tasks import check_abandoned
from tensorkeep.weights.host_memory import allocate, bytes_of
from tensorkeep.weights.load.into_tensors import dtype_named
from tensorkeep.weights.stored_checkpoint import Span, StoredCheckpoint

_BATCH = 2 << 20
"""Elements that are read at once. In bytes that is whole blocks, so that none is read twice."""
_SLICE = 1 << 17
"""Elements that are converted at once, which then stay in the CPU's cache."""

Write = Callable[[int, int, memoryview], None]
"""Is given a tensor's index, an offset among its bytes, and the bytes from there."""


class Term(NamedTuple):
    """One input, and how much it counts."""

    stored: StoredCheckpoint
    weight: float


class _Stretch(NamedTuple):
    """Elements of one tensor, in row-major order."""

    tensor: int
    start: int
    length: int


def can_average(dtype: str) -> bool:
    # A float4 element is two numbers, which torch cannot convert.
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.startswith("float4")


def mean_dtype(dtypes: Collection[str]) -> str:
    """The dtype that all have, or else one that holds the values of each."""
    first = next(iter(dtypes))
    if len(set(dtypes)) == 1:
        return first
    if first.startswith("complex"):
        return "complex128" if "complex128" in dtypes else "complex64"
    return "float64" if "float64" in dtypes else "float32"


def write_means(terms: Sequence[Term], indices: Iterable[int], write: Write) -> set[int]:
    """Write the mean of each tensor, and return those whose bytes are not the same in all terms.

    A single term is copied bit for bit. So is the first for a dtype that has no mean.
    """
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index in indices:
        alike[tuple(term.stored.manifest.tensors[index].dtype for term in terms)].append(index)
    differing: set[int] = set()
    for dtypes, members in alike.items():
        for batch in _batches(terms[0].stored.manifest.tensors, members):
            check_abandoned()
            result, differs = _mean(terms, [*map(dtype_named, dtypes)], batch)
            differing.update(batch[place].tensor for place in np.flatnonzero(differs))
            result = result.to(dtype_named(mean_dtype(dtypes)))
            for span in _spans(batch, result):
                write(*span)
    return differing


def _batches(tensors: Sequence[Tensor], indices: Sequence[int]) -> Iterator[list[_Stretch]]:
    """Small tensors together, and large ones in several. All have one dtype."""
    limit = max(_BATCH, BLOCK // tensors[indices[0]].width)
    batch: list[_Stretch] = []
    used = 0
    for index in indices:
        count = tensors[index].size // tensors[index].width
        for start in range(0, count, limit):
            length = min(limit, count - start)
            if used + length > limit:
                yield batch
                batch, used = [], 0
            batch.append(_Stretch(index, start, length))
            used += length
    if batch:
        yield batch


def _bounds(batch: Sequence[_Stretch], width: int) -> list[int]:
    return [0, *accumulate(stretch.length * width for stretch in batch)]


def _spans(batch: Sequence[_Stretch], flat: torch.Tensor) -> Iterator[Span]:
    memory, width = bytes_of(flat), flat.itemsize
    for stretch, (low, high) in zip(batch, pairwise(_bounds(batch, width)), strict=True):
        yield Span(stretch.tensor, stretch.start * width, memory[low:high])


def _mean(
    terms: Sequence[Term], dtypes: Sequence[torch.dtype], batch: Sequence[_Stretch]
) -> tuple[torch.Tensor, NDArray[np.bool_]]:
    """The stretches' means end to end, and for each stretch whether the terms differ in it."""
    count = sum(stretch.length for stretch in batch)
    wide = torch.complex128 if dtypes[0].is_complex else torch.float64
    sums = len(terms) > 1 and can_average(str(dtypes[0]).removeprefix("torch."))
    total = allocate(count * wide.itemsize).view(wide)
    first, other = (allocate(count * max(each.itemsize for each in dtypes)) for _ in range(2))
    differs = np.full(len(batch), len(set(dtypes)) > 1)
    starts = _bounds(batch, dtypes[0].itemsize)[:-1]
    for number, (term, dtype) in enumerate(zip(terms, dtypes, strict=True)):
        raw = (other if number else first)[: count * dtype.itemsize]
        term.stored.fill(_spans(batch, values := raw.view(dtype)))
        if number and not differs.all():
            differs |= np.logical_or.reduceat(raw.numpy() != first.numpy(), starts)
        if sums:
            for into, part in zip(total.split(_SLICE), values.split(_SLICE), strict=True):
                # Not `add_(alpha=…)`, which may fuse the two steps and so round differently.
                into.add_(part.to(wide).mul(term.weight))
    if not sums:
        return first.view(dtypes[0]), differs
    return total.div_(sum(term.weight for term in terms)), differs
