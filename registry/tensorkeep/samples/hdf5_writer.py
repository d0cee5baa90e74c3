"""Writing arrays to an HDF5 file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]], **attributes: str) -> Path:
    """Write each array as a dataset. A `/` in a name puts it in a group."""
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    return path
