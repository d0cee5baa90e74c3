"""Writing arrays to an HDF5 file."""

import io
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from tensorkeep.samples.sample_layout import PARALLEL_MARK
from tensorkeep.tasks import check_abandoned

_CHUNK_BYTES = 2**18
_PROBED = 2**13
_GZIP = {"compression": "gzip", "compression_opts": 1}
"""The fastest level, since training waits."""


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]], **attributes: str) -> Path:
    """Write each array as a dataset. A `/` in a name puts it in a group."""
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    return path


def samples_file(arrays: Mapping[str, NDArray[Any]]) -> memoryview:
    """An HDF5 file of parallel arrays, in which objects are text. Equal arrays give equal bytes."""
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.attrs[PARALLEL_MARK] = True
        for name, array in sorted(arrays.items()):
            check_abandoned()
            dtype = h5py.string_dtype() if array.dtype.hasobject else array.dtype
            packed = {"chunks": _chunk(array), **_GZIP} if _compresses(array) else {}
            file.create_dataset(name, data=array, dtype=dtype, track_times=False, **packed)
    return buffer.getbuffer()


def _compresses(array: NDArray[Any]) -> bool:
    """Whether gzip would halve it, as it does a mask. On noisy floats it only takes time."""
    if array.dtype.hasobject:
        return False
    probe = array.flat[:: array.size // _PROBED | 1].tobytes()
    return len(zlib.compress(probe, 1)) < len(probe) / 2


def _chunk(array: NDArray[Any]) -> tuple[int, ...]:
    """Whole samples, or a part of one. h5py's own choice spreads a sample over many chunks."""
    shape = [*array.shape]
    while math.prod(shape) * array.itemsize > _CHUNK_BYTES:
        axis = 0 if shape[0] > 1 else shape.index(max(shape))
        shape[axis] = (shape[axis] + 1) // 2
    return tuple(shape)
