"""Handwritten digits and two photographs, as tensors and as HDF5 samples."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits, load_sample_images
from torch.nn import functional

from tensorkeep.samples.hdf5_writer import write_arrays
from tensorkeep.weights.signature import Signature

SIGNATURE = Signature(layout="GRAYSCALE", size=8, scale=1 / 16, labels=list("0123456789"))
_CROP, _CORNERS = 160, 12


class Split(NamedTuple):
    pixels: NDArray[np.uint8]
    labels: torch.Tensor

    @property
    def images(self) -> torch.Tensor:
        return torch.from_numpy(self.pixels)[:, None] * SIGNATURE.scale


class Digits(NamedTuple):
    train: Split
    validation: Split
    test: Split


def digits() -> Digits:
    found = load_digits()
    parts = np.split(np.random.default_rng(0).permutation(len(found.target)), [1197, 1497])
    pixels = found.images.astype(np.uint8)
    return Digits(*(Split(pixels[part], torch.from_numpy(found.target[part])) for part in parts))


def sample_fields(split: Split, scores: torch.Tensor) -> dict[str, NDArray[Any]]:
    return {
        "image": split.pixels,
        "label": split.labels.numpy(),
        "prediction": scores.argmax(1).numpy(),
        "probabilities": scores.softmax(1).numpy(),
    }


def write_digits(path: Path, split: Split, scores: torch.Tensor) -> Path:
    source = "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak"
    return write_arrays(path, sample_fields(split, scores), source=source)


def _features(crop: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """Sobel edges, Harris corners as (row, column), and lines where an edge joins two corners."""
    gray = torch.tensor(crop).float().mean(2)[None, None] / 255
    sobel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    padded = functional.pad(gray, (1, 1, 1, 1), mode="replicate")
    dx, dy = functional.conv2d(padded, torch.stack([sobel, sobel.T])[:, None])[0]
    edges = torch.hypot(dx, dy)
    edges /= edges.max()

    xx, yy, xy = functional.avg_pool2d(torch.stack([dx * dx, dy * dy, dx * dy]), 5, 1, 2)
    response = xx * yy - xy**2 - 0.05 * (xx + yy) ** 2
    peaks = response * (response == functional.max_pool2d(response[None], 21, 1, 10)[0])
    corners = torch.stack(
        torch.unravel_index(peaks.flatten().topk(_CORNERS).indices, peaks.shape), 1
    )

    shares = torch.linspace(0, 1, 32)[:, None, None, None]
    along = torch.lerp(corners[:, None].float(), corners[None].float(), shares).round().long()
    strength = edges[along[..., 0], along[..., 1]].mean(0).triu(1)
    lines = strength >= strength.flatten().topk(_CORNERS // 2).values[-1]
    return {
        "image": crop,
        "heatmap": edges.numpy(),
        "valid_mask": (edges > 0.25).numpy(),
        "junc_points": corners.numpy(),
        "line_map": (lines | lines.T).numpy().astype(np.uint8),
    }


def write_photographs(path: Path) -> Path:
    crops = [
        photograph[top : top + _CROP, left : left + _CROP]
        for photograph in load_sample_images().images
        for top in (70, 200)
        for left in (90, 220, 350)
    ]
    arrays = {
        f"crop_{number}/{name}": array
        for number, crop in enumerate(crops)
        for name, array in _features(crop).items()
    }
    source = "Crops of photographs by danielbuechele (CC BY 2.0), from scikit-learn"
    return write_arrays(path, arrays, source=source)
