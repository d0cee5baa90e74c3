"""Tensors as bytes, and the host memory that bytes pass through."""

import ctypes
import mmap
import sys
import weakref
from contextlib import suppress

import torch

_MADV_WIPEONFORK = 18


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


def allocate(size: int, *, pinned: bool = False) -> torch.Tensor:
    """Page-aligned bytes that go back to the system as soon as they are dropped."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Huge pages make the first copy cheap. Wiping spares copy-on-write after a fork.
        for advice in (mmap.MADV_HUGEPAGE, *([] if pinned else [_MADV_WIPEONFORK])):
            with suppress(OSError):
                memory.madvise(advice)
    with torch.inference_mode(False):
        buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        # torch's own pinned allocator rounds sizes up to a power of two.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), len(memory), 1))
        weakref.finalize(buffer, _unpin, buffer.data_ptr(), memory).atexit = False
    return buffer


def _unpin(address: int, still_mapped: mmap.mmap) -> None:
    """`still_mapped` is passed only to keep the memory mapped until it has been unpinned."""
    if torch.cuda.is_initialized():  # False in a forked child, which must not call CUDA.
        torch.cuda.cudart().cudaHostUnregister(address)
