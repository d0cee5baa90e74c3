"""Find the class scores in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorkeep.errors import InvalidInputError


def class_scores(output: Any, wanted: str | int | None) -> torch.Tensor:
    """The output with the name or position `wanted`, or the last tensor if that is None.

    If the model returns a single tensor, that is the answer whatever is wanted.
    """
    if isinstance(output, torch.Tensor):
        return output
    tensors = {name: value for name, value in _named(output) if isinstance(value, torch.Tensor)}
    if not tensors:
        raise InvalidInputError(
            f"The model returned a {type(output).__name__} that holds no tensor."
            " Score it with a function of your own: --fn pkg.mod:evaluate."
        )
    if wanted is None:
        return list(tensors.values())[-1]
    if str(wanted) in tensors:
        return tensors[str(wanted)]
    values = [value for _, value in _named(output)]
    in_range = isinstance(wanted, int) and -len(values) <= wanted < len(values)
    if in_range and isinstance(found := values[int(wanted)], torch.Tensor):
        return found
    raise InvalidInputError(
        f"The model has no output {wanted!r}. Its outputs are {', '.join(tensors)};"
        " name one of them in the signature."
    )


def _named(output: Any) -> list[tuple[str, Any]]:
    """The parts of a mapping, a sequence or an object, each with its name or position."""
    if isinstance(output, Mapping):
        return [(str(name), value) for name, value in output.items()]
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", range(len(output)))
        return [(str(name), value) for name, value in zip(names, output, strict=True)]
    return list(getattr(output, "__dict__", {}).items())
