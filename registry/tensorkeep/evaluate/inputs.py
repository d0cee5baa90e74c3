"""Convert a sample to the tensor that a signature asks for."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from tensorkeep.errors import InvalidInputError
from tensorkeep.weights.signature import CHANNELS, Signature

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


def model_input(sample: Any, signature: Signature, *, arranged: bool = False) -> torch.Tensor:
    """Convert a sample to a tensor of channels, height and width. Colour is taken to be RGB.

    A sample that is not an image, such as a vector of features, is only scaled. One that is
    `arranged` has its channels first already, however many, and may be a volume.
    """
    array = np.asarray(sample)
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(
            f"Input {signature.input!r} holds {array.dtype} values, not numbers."
            " Choose another field with --input."
        )
    tensor = torch.from_numpy(array.astype(np.float32))
    if arranged:
        fits = tensor.ndim == 3 and (not signature.layout or len(tensor) in (1, 3, 4))
        image = tensor if fits else None
    else:
        image = _channels_first(tensor)
    if image is not None:
        tensor = _resized(_in_layout(image, signature.layout), signature)
    elif signature.layout or signature.size:
        channels = CHANNELS.get(signature.layout or "", "C")
        raise InvalidInputError(
            f"Input {signature.input!r} needs an image, of shape (1, {channels}, H, W), but a"
            f" sample has shape {array.shape}. Give H×W, H×W×C or C×H×W with 1, 3 or 4 channels,"
            " or take the layout and size out of the signature."
        )
    mean, std = (
        _per_channel(values, tensor, signature) for values in (signature.mean, signature.std)
    )
    tensor = (tensor * signature.scale - mean) / std
    return tensor.half() if signature.layout == "GRAYSCALE_FLOAT16" else tensor


def _channels_first(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor as channels, height and width; None if its shape is not an image's."""
    if tensor.ndim == 4 and len(tensor) == 1:
        return _channels_first(tensor[0])
    if tensor.ndim == 2:
        return tensor[None]
    if tensor.ndim == 3:
        first, last = (length in (1, 3, 4) for length in tensor.shape[::2])
        if last and not (first and tensor.shape[0] < tensor.shape[2]):
            return tensor.permute(2, 0, 1)
        if first:
            return tensor
    return None


def _in_layout(image: torch.Tensor, layout: str | None) -> torch.Tensor:
    if layout is None:
        return image
    image = image[:3]  # Drop the alpha channel.
    if CHANNELS[layout] == 1:
        return image if len(image) == 1 else torch.tensordot(torch.tensor(_LUMA), image, 1)[None]
    image = image.expand(3, -1, -1)
    return image.flip(0) if layout == "BGR" else image


def _resized(image: torch.Tensor, signature: Signature) -> torch.Tensor:
    if signature.size in (None, image.shape[1:]):
        return image
    resized: torch.Tensor = interpolate(
        image[None], signature.size, mode="bilinear", antialias=True
    )
    return resized[0]


def _per_channel(values: Any, sample: torch.Tensor, signature: Signature) -> torch.Tensor:
    """Shape a mean or a std so that it broadcasts over the sample."""
    numbers = torch.tensor(values)
    if numbers.ndim == 0:
        return numbers
    if sample.ndim not in (3, 4) or len(sample) != len(numbers):
        raise InvalidInputError(
            f"Input {signature.input!r} has a mean or std for {len(numbers)} channels, but a"
            f" sample has shape {tuple(sample.shape)}. Give the signature a layout."
        )
    return numbers.reshape(-1, *[1] * (sample.ndim - 1))
