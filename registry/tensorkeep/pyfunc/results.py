"""From what a model returns to what MLflow can send as JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def as_arrays(output: Any) -> Any:
    """Tensors become arrays, in dicts and lists. An object becomes a dict of its tensors."""
    if isinstance(output, torch.Tensor):
        # NumPy has no bfloat16 or float8.
        narrow = output.is_floating_point() and output.element_size() < 4
        return (output.float() if narrow else output).numpy(force=True)
    if isinstance(output, Mapping):
        return {str(name): as_arrays(value) for name, value in output.items()}
    if isinstance(output, list | tuple):
        values = [as_arrays(value) for value in output]
        names = getattr(output, "_fields", None)
        return dict(zip(names, values, strict=True)) if names else values
    if isinstance(output, str | int | float | np.ndarray | np.generic | None):
        return output
    parts = ((name, getattr(output, name, None)) for name in _attributes(output))
    return {name: as_arrays(value) for name, value in parts if isinstance(value, torch.Tensor)}


def _attributes(value: object) -> list[str]:
    return [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
