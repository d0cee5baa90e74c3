"""Read a mask beside its image and the model's output, whatever the order of their axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.errors import InvalidInputError

IGNORED = -1
"""The class number of a pixel that is not scored."""
WHITE = 255
_UNLABELLED = (WHITE, -1, -100)
_OWN_FUNCTION = "score with a function of your own: --fn pkg.mod:evaluate"

Shape = tuple[int, ...]


def channels_first(image: NDArray[Any], mask: Shape, volumes: bool | None) -> NDArray[Any] | None:
    """The image as channels and the axes that it shares with the mask; None if there are none.

    `volumes` says whether the model takes them, if that is known.
    """
    if not image.ndim:
        return None
    readings = [image[None], image, np.moveaxis(image, -1, 0)]
    if image.ndim == 3 and image.shape == mask:
        # A volume with its class numbers, or a picture with as many channels as its mask.
        volume = min(mask[0], mask[-1]) > 4 if volumes is None else volumes
        readings = readings[:1] if volume else readings[1:]
    sizes = (mask, mask[1:], mask[:-1])
    fitting = [each for each in readings if each.ndim in (3, 4) and each.shape[1:] in sizes]
    return min(fitting, key=len, default=None)


def planes(mask: NDArray[Any], size: Shape) -> NDArray[Any] | None:
    """The mask as channels of that size; None if it has another."""
    while mask.ndim > len(size) + 1 and len(mask) == 1:
        mask = mask[0]
    readings = (mask[None], mask, np.moveaxis(mask, -1, 0))
    return next((each for each in readings if each.shape[1:] == size), None)


def class_numbers(
    mask: NDArray[Any], classes: int, black_and_white: Callable[[], bool], sample: str
) -> NDArray[np.int16]:
    """Each pixel's class, from what `planes` gave. `sample` is how errors name it.

    `black_and_white` says whether 255 stands for class 1 in this file.
    """
    if len(mask) > 1:
        return _from_one_hot(mask, classes, sample)
    values = mask[0].astype(np.float32)  # So that any dtype compares with 255 and with -100.
    if classes == 2 and (white := values == WHITE).any() and black_and_white():
        values[white] = 1
    known = (values >= 0) & (values < classes) & (values == values.round())
    others = values[~known]
    if len(strange := others[~np.isin(others, _UNLABELLED)]):
        if not float(strange[0]).is_integer():
            raise InvalidInputError(
                f"{sample} has the value {strange[0]:g} in its mask, which is no class number."
                " Threshold a soft mask, and resize masks by the nearest neighbour."
            )
        raise InvalidInputError(
            f"{sample} has the value {strange[0]:g} in its mask, but the model scores {classes}"
            f" classes. Number them from 0 to {classes - 1}, and give a pixel that is not to be"
            " scored 255, -1 or -100."
        )
    return np.where(known, values, IGNORED).astype(np.int16)


def _from_one_hot(mask: NDArray[Any], classes: int, sample: str) -> NDArray[np.int16]:
    if len(mask) != classes:
        raise InvalidInputError(
            f"{sample} has a mask of {len(mask)} channels, but the model scores {classes} classes."
            " A one-hot mask has a channel for each, the background first. Convert colours to"
            " class numbers."
        )
    ones = mask == 1
    if len(strange := mask[~ones & (mask != 0)]):
        raise InvalidInputError(
            f"{sample} has the value {strange[0]:g} in a mask of {classes} channels. A one-hot mask"
            " holds only 0 and 1. Convert colours or soft labels to class numbers."
        )
    marked = ones.sum(0, dtype=np.int16)
    if (marked > 1).any():
        raise InvalidInputError(
            f"{sample} has a mask whose channels overlap, so it is multi-label, not one-hot. Give"
            f" each pixel one class, or {_OWN_FUNCTION}."
        )
    if not marked.all():
        raise InvalidInputError(
            f"{sample} has pixels that are in no channel of its mask. A one-hot mask has the"
            " background as channel 0. For pixels that are not to be scored, store class numbers"
            f" with 255 there. If the masks are multi-label, {_OWN_FUNCTION}."
        )
    numbers: NDArray[np.int16] = ones.argmax(0).astype(np.int16)
    return numbers
