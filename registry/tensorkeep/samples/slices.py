"""What a slice of a dataset costs to read, and which slices stand for a huge one."""

import math
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from tensorkeep.errors import InvalidInputError

MAX_BYTES = 128 * 2**20
MAX_OBJECTS = 1_000_000
MAX_CHUNK_BYTES = 512 * 2**20
MAX_TOUCHED_BYTES = 2 * 2**30
MAX_TOUCHED_CHUNKS = 100_000
_READ_AHEAD = 64 * 2**10

Index = tuple[int | slice, ...]


def spans(dataset: h5py.Dataset, index: Index) -> list[range]:
    """The positions that `index` takes on each axis."""
    shape = dataset.shape or ()
    padded = (*index, *[slice(None)] * (len(shape) - len(index)))
    try:
        taken = [range(size)[part] for size, part in zip(shape, padded, strict=True)]
    except (IndexError, ValueError, TypeError):
        taken = None
    if taken is None or any(isinstance(part, range) and part.step < 0 for part in taken):
        raise InvalidInputError(
            f"{index} is no part of {dataset.name}, whose shape is {shape}."
            " Give an integer or a forward slice for each axis."
        )
    return [part if isinstance(part, range) else range(part, part + 1) for part in taken]


def why_too_costly(dataset: h5py.Dataset, taken: Sequence[range]) -> str | None:
    """Why reading these positions would take too much memory or time; None if it would not."""
    itemsize = dataset.dtype.itemsize
    elements = math.prod(map(len, taken))
    if elements * itemsize > MAX_BYTES or (dataset.dtype.hasobject and elements > MAX_OBJECTS):
        return f"this part holds {elements:,} values, too many at once. Take a smaller slice."
    chunk = dataset.chunks or _block(dataset.shape or (), _READ_AHEAD // itemsize)
    chunk_bytes = math.prod(chunk) * itemsize
    if chunk_bytes > MAX_CHUNK_BYTES and dataset.id.get_create_plist().get_nfilters():
        return (
            f"each compressed chunk holds {chunk_bytes // 2**20:,} MiB, and the limit is"
            f" {MAX_CHUNK_BYTES // 2**20} MiB. Write it with smaller chunks."
        )
    touched = elements and math.prod(
        min(len(span), span[-1] // size - span[0] // size + 1)
        for span, size in zip(taken, chunk, strict=True)
    )
    if touched > MAX_TOUCHED_CHUNKS or (touched > 1 and touched * chunk_bytes > MAX_TOUCHED_BYTES):
        return (
            f"this part is scattered over {touched:,} chunks of the file."
            " Slice along another axis, or take a smaller slice."
        )
    return None


def spread_blocks(taken: Sequence[range], count: int, elements: int) -> Iterator[Index]:
    """Up to `count` blocks of about `elements` neighbouring values, evenly spread over `taken`."""
    sizes = [len(span) for span in taken]
    block = _block(sizes, elements)
    grid = [math.ceil(size / side) for size, side in zip(sizes, block, strict=True)]
    total = math.prod(grid)
    for number in np.unique(np.linspace(0, total - 1, count).round()):
        rest, parts = min(int(number), total - 1), []
        for span, side, cells in reversed(list(zip(taken, block, grid, strict=True))):
            rest, cell = divmod(rest, cells)
            part = span[cell * side : (cell + 1) * side]
            parts.append(slice(part.start, part.stop, part.step))
        yield tuple(reversed(parts))


def _block(sizes: Sequence[int], elements: int) -> list[int]:
    """The shape of about `elements` values that are neighbours in C order."""
    block = []
    for size in reversed(sizes):
        block.append(max(1, min(size, elements)))
        elements //= block[-1]
    return block[::-1]
