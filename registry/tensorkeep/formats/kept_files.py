"""Files as a part of a state, such as a tokenizer's or an adapter's, and back again.

Each is an array of its bytes. A safetensors file is its tensors and its header instead, so that
they share their storage with equal ones. An imported `torch.save` file is its plain values.
"""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from tensorkeep.errors import MismatchError
from tensorkeep.formats import writer

PLAIN = "values"
"""The only key of what stands for a `torch.save` file."""


def read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors, and the text in the header. The library maps the file, so this costs little."""
    try:
        with safe_open(path, "pt") as file:
            names = getattr(file, "offset_keys", file.keys)()  # Older releases can only sort them.
            tensors = {name: file.get_tensor(name) for name in names}
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(str(error)) from error


def read_file(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return np.fromfile(path, np.uint8)
    tensors, header = read_safetensors(path)
    return {"tensors": tensors, "header": header}


def write_files(files: Mapping[str, Any], folder: Path) -> None:
    """Write the files, whose names are paths with `/`, into the folder."""
    paths = {inside(folder, name): content for name, content in files.items()}
    for path, content in paths.items():
        if not isinstance(content, dict):
            writer.write_bytes([memoryview(content)], path)
        elif PLAIN in content:
            writer.write_state(content[PLAIN], path)
        else:
            writer.write_bytes([save(content["tensors"], content["header"] or None)], path)


def as_bytes(files: Any) -> Any:
    """The files in a form that `torch.load` accepts by default. Any other value is left alone."""

    def is_file(content: Any) -> bool:
        return isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.ndim == 1

    if type(files) is not dict:
        return files
    return {name: each.tobytes() if is_file(each) else each for name, each in files.items()}


def inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise MismatchError(f"The checkpoint names a file outside its folder: {name!r}.")
    return folder / path
