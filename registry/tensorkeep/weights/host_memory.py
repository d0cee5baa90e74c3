"""Tensors as bytes, and the host memory that bytes pass through."""

import ctypes
import logging
import mmap
import sys
import weakref
from contextlib import suppress

import torch

from tensorkeep.units import format_size

log = logging.getLogger("tensorkeep")

_MADV_WIPEONFORK = 18
_PORTABLE = 1


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is on the CPU and is exactly the bytes that are stored."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a flat tensor. Going through NumPy would forbid resizing its storage."""
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def shaped(raw: torch.Tensor, dtype: torch.dtype, shape: torch.Size | list[int]) -> torch.Tensor:
    """View bytes as a tensor of that dtype and shape."""
    return raw.view(dtype).view(shape)


def allocate(size: int, *, pinned_for: torch.device | None = None) -> torch.Tensor:
    """Page-aligned bytes that go back to the system as soon as they are dropped.

    `pinned_for` is a GPU in use, since pinning needs a context. Every GPU then benefits.
    """
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Huge pages make the first copy cheap. Wiping gives a forked worker none of the pages:
        # pinned ones it would copy at once, and others at our next write.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    with torch.inference_mode(False):
        buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned_for is not None and _pin(buffer, pinned_for):
        weakref.finalize(buffer, _unpin, buffer.data_ptr(), pinned_for, memory).atexit = False
    return buffer


def _pin(buffer: torch.Tensor, gpu: torch.device) -> bool:
    # torch's own pinned allocator rounds sizes up to a power of two.
    with torch.cuda.device(gpu):
        code = int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), _PORTABLE))
        if code:
            # CUDA would report the failure again at the next launch, which must not be the user's.
            with suppress(RuntimeError):
                torch.ones(1, device=gpu)
            log.warning(
                "Cannot pin %s of memory (CUDA error %s), so copies with the GPU are slower.",
                *(format_size(len(buffer)), code),
            )
    return not code


def _unpin(address: int, gpu: torch.device, still_mapped: mmap.mmap) -> None:
    """`still_mapped` is passed only to keep the memory mapped until it has been unpinned."""
    if torch.cuda.is_initialized():  # False in a forked child, which must not call CUDA.
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(address)
