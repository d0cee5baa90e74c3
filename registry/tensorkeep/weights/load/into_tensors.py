"""Moving stored bytes into tensors that exist already, on any device."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from tensorkeep.cycles import without_cycle_collection
from tensorkeep.errors import ConflictError
from tensorkeep.store.manifest import Tensor
from tensorkeep.store.packs import BLOCK
from tensorkeep.weights.host_memory import allocate, bytes_of, is_flat, shaped
from tensorkeep.weights.stored_checkpoint import WIDE_WINDOW, Span, StoredCheckpoint

_ALIGNMENT = 64
_kept = threading.local()
"""Each thread's pinned windows, which are slow to allocate."""


class _Slab(NamedTuple):
    """A view of a target that fits in a window, and the bytes of the saved tensor that fill it."""

    tensor: int
    start: int
    size: int
    dtype: torch.dtype
    target: torch.Tensor


@cache
def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ConflictError(f"torch {torch.__version__} has no dtype {name!r}. Upgrade torch.")
    return dtype


def empty_like_saved(
    saved: Tensor, device: torch.device, floats: torch.dtype | None = None
) -> torch.Tensor:
    """An empty tensor for the saved one. `floats` replaces any floating-point dtype."""
    dtype = dtype_named(saved.dtype)
    if floats and dtype.is_floating_point:
        dtype = floats
    formats = {"channels_last": torch.channels_last, "channels_last_3d": torch.channels_last_3d}
    layout = formats.get(saved.memory_format or "", torch.contiguous_format)
    return torch.empty(saved.shape, dtype=dtype, device=device, memory_format=layout)


def _slabs(
    target: torch.Tensor, width: int, limit: int, start: int = 0
) -> Iterator[tuple[torch.Tensor, int]]:
    """Views of at most `limit` stored bytes that cover the target in row-major order."""
    if target.numel() * width <= limit:
        yield target, start
        return
    if target.is_contiguous():
        target = target.view(-1)
    row = target[0].numel() * width
    for part in target.split(limit // row) if row <= limit else target.unbind():
        yield from _slabs(part, width, limit, start)
        start += part.numel() * width


@without_cycle_collection()
def _routes(
    stored: StoredCheckpoint, targets: Iterable[tuple[int, torch.Tensor]]
) -> tuple[dict[int, Span], list[_Slab]]:
    """What can be read straight into its target, by address; and what must pass a window."""
    direct: dict[int, Span] = {}
    slabs: list[_Slab] = []
    for index, target in targets:
        saved = stored.manifest.tensors[index]
        if not saved.pieces:
            continue
        dtype = dtype_named(saved.dtype)
        if target.dtype is dtype and is_flat(target) and target.data_ptr() not in direct:
            direct[target.data_ptr()] = Span(index, 0, bytes_of(target))
        else:
            # Single blocks fill the windows best.
            limit = (
                BLOCK if target.is_contiguous() and stored.is_one_stretch(index) else WIDE_WINDOW
            )
            for part, start in _slabs(target.detach(), saved.width, limit):
                slabs.append(_Slab(index, start, part.numel() * saved.width, dtype, part))
    return direct, slabs


def transfer(stored: StoredCheckpoint, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
    """Fill each target from the manifest's tensor of that index, converting its dtype if needed."""
    direct, slabs = _routes(stored, targets)
    # Two reads at once into memory that overlaps would fail each other's checksums.
    apart: list[Span] = []
    overlapping: list[Span] = []
    end = 0
    for address in sorted(direct):
        (apart if address >= end else overlapping).append(direct[address])
        end = max(end, address + len(direct[address].into))
    stored.fill(apart)
    for span in overlapping:
        stored.fill([span])
    if slabs:
        _through_windows(stored, slabs)


def _windows(gpu: torch.device | None) -> list[torch.Tensor]:
    if gpu is None:
        return [allocate(WIDE_WINDOW)]
    if not hasattr(_kept, "pinned"):
        _kept.pinned = [allocate(WIDE_WINDOW, pinned_for=gpu) for _ in range(2)]
    return list(_kept.pinned)


def _through_windows(stored: StoredCheckpoint, slabs: list[_Slab]) -> None:
    """Read the slabs into a buffer and copy them from there to their targets.

    For CUDA there are two pinned buffers: one is read and checked while the other is sent.
    """
    devices = {slab.target.device for slab in slabs if slab.target.is_cuda}
    windows = _windows(next(iter(devices), None))
    sent: list[list[torch.cuda.Event]] = [[] for _ in windows]
    try:
        for turn, batch in zip(itertools.cycle(range(len(windows))), _batches(slabs), strict=False):
            for event in sent[turn]:
                event.synchronize()
            places = [(slab, windows[turn][at : at + slab.size]) for slab, at in batch]
            stored.fill([Span(slab.tensor, slab.start, bytes_of(raw)) for slab, raw in places])
            for slab, raw in places:
                source = shaped(raw, slab.dtype, slab.target.shape)
                slab.target.copy_(source, non_blocking=slab.target.is_cuda)
            sent[turn] = [torch.cuda.current_stream(device).record_event() for device in devices]
    finally:
        for device in devices:
            torch.cuda.current_stream(device).synchronize()


def _batches(slabs: list[_Slab]) -> Iterator[list[tuple[_Slab, int]]]:
    """Groups of slabs that fit in one window together, each slab with its offset there."""
    batch: list[tuple[_Slab, int]] = []
    used = 0
    for slab in slabs:
        if used + slab.size > WIDE_WINDOW:
            yield batch
            batch, used = [], 0
        batch.append((slab, used))
        used += slab.size + -slab.size % _ALIGNMENT
    yield batch
