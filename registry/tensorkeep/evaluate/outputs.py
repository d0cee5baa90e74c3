"""Find the class scores in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorkeep.errors import InvalidInputError
from tensorkeep.weights.signature import Signature

_USUAL_NAMES = ("out", "logits")
"""Those of a segmentation in torchvision and in Transformers."""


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


def pixel_scores(output: Any, signature: Signature, batch: int, volumes: bool) -> torch.Tensor:
    """The scores for a batch of images or volumes, as batch, classes and the pixels' axes."""
    wanted = _segmentation_in(output) if signature.output is None else signature.output
    scores = class_scores(output, wanted).detach()
    if scores.shape[:1] != (batch,) or not 2 < scores.ndim < 6 or not scores.is_floating_point():
        raise InvalidInputError(
            f"The labels are masks, but the model's output has shape {tuple(scores.shape)} and"
            f" dtype {scores.dtype}, not scores of shape ({batch}, classes, H, W) or ({batch},"
            " classes, D, H, W). Name the right output in the signature, or other labels with"
            " --label."
        )
    if scores.ndim <= (4 if volumes else 3):  # A binary model may drop its only channel.
        scores = scores[:, None]
    check_scores(scores, signature)
    return scores


def _segmentation_in(output: Any) -> str | None:
    """The name of the output that holds the masks' scores, if any has the axes for that."""
    maps = {n: v for n, v in _named(output) if isinstance(v, torch.Tensor) and v.ndim > 2}
    if usual := [name for name in _USUAL_NAMES if name in maps]:
        return usual[0]
    if not maps:
        return None
    # Deep supervision adds smaller outputs for the same classes.
    first, *others = sorted(maps, key=lambda name: -maps[name].numel())
    largest = maps[first]
    if all(maps[n].shape[1] == largest.shape[1] and maps[n].shape != largest.shape for n in others):
        return first
    shapes = ", ".join(f"{name} of shape {tuple(value.shape)}" for name, value in maps.items())
    example = first if first.isdecimal() else repr(first)
    raise InvalidInputError(
        f"Several of the model's outputs could be the segmentation: {shapes}. Name one in the"
        f" run's signature, as in tk.Signature(output={example})."
    )


def check_scores(scores: torch.Tensor, signature: Signature) -> None:
    """Raise if they contradict the signature. Axis 1 has the classes, or class 1 of two alone."""
    if not signature.logits and ((scores < 0) | (scores > 1.01)).any():
        raise InvalidInputError(
            "The signature says that the scores are probabilities, but some are outside 0 to 1."
            " Set logits=True."
        )
    classes = max(scores.shape[1], 2)
    if signature.labels and len(signature.labels) != classes:
        raise InvalidInputError(
            f"The signature has {len(signature.labels)} labels, but the model scores"
            f" {classes} classes. Give one label for each."
        )


def class_names(signature: Signature, classes: int) -> list[str]:
    return list(signature.labels or map(str, range(classes)))


def diverged(index: int) -> InvalidInputError:
    return InvalidInputError(
        f"The model gives NaN or infinite scores for sample {index}."
        " Its weights may have diverged, or the sample holds NaN."
    )


def _named(output: Any) -> list[tuple[str, Any]]:
    """The parts of a mapping, a sequence or an object, each with its name or position."""
    if isinstance(output, Mapping):
        return [(str(name), value) for name, value in output.items()]
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", range(len(output)))
        return [(str(name), value) for name, value in zip(names, output, strict=True)]
    return list(getattr(output, "__dict__", {}).items())
