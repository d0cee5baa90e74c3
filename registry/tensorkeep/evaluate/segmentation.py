"""Score a segmentation model on the images and masks of an HDF5 file."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate import masks, outputs
from tensorkeep.evaluate.inference import Amp, predict
from tensorkeep.evaluate.inputs import model_input
from tensorkeep.evaluate.labelled_file import BATCH_SIZE, LabelledFile, batches
from tensorkeep.evaluate.overlap import Overlap
from tensorkeep.evaluate.scores import Scores
from tensorkeep.evaluate.worst_cases import WorstCases
from tensorkeep.tasks import Progress
from tensorkeep.weights.signature import Signature

log = logging.getLogger("tensorkeep")

_BATCH_PIXELS = 2**21


class _Sample(NamedTuple):
    number: int
    image: NDArray[Any]
    mask: NDArray[Any]
    size: masks.Shape | None
    """That of the stored image, if the mask has it too."""
    input_size: masks.Shape


@dataclass(frozen=True)
class Segmentation:
    """Scores a model against the masks in `file`. By default a batch is sized by its pixels."""

    file: LabelledFile
    batch_size: int | None = None
    amp: Amp = False

    def check(self, signature: Signature) -> None:
        """Read the first sample, to raise early an error that every checkpoint would run into."""
        next(self._samples(signature, None))

    def __call__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        signature: Signature,
        progress: Progress | None = None,
    ) -> Scores:
        self.file.refresh()
        overlap, worst, within_0_and_1 = None, WorstCases(), signature.logits
        black_and_white = cache(partial(self._lacks_class_1, signature))
        for inputs, samples in batches(self._samples(signature, _takes_volumes(model)), self._size):
            output = predict(model, inputs, device, self.amp)
            volumes = len(samples[0].size or ()) == 3
            scores = outputs.pixel_scores(output, signature, len(inputs), volumes)
            within_0_and_1 &= scores.shape[1] == 1 and bool(0 <= scores.min() <= scores.max() <= 1)
            overlap = overlap or Overlap(max(scores.shape[1], 2))
            for place, sample in enumerate(samples):
                truth = self._truth(sample, scores.shape[2:], overlap.classes, black_and_white)
                prediction = _prediction(scores[place], truth.shape, signature, sample.number)
                if means := overlap.add(truth, prediction):
                    pictures = {"image": sample.image, "truth": truth, "prediction": prediction}
                    worst.offer(sample.number, means["dice"], means["iou"], **pictures)
            del output, scores  # Or the device would hold two batches' scores during the next pass.
            if progress:
                progress(samples[-1].number + 1, len(self.file))

        assert overlap
        self._check_both_sides(overlap)
        if within_0_and_1:  # As logits, they have made every pixel foreground.
            log.warning(
                "All of the model's scores lie between 0 and 1, so they are scored again as"
                " probabilities. If it ends with a sigmoid, save that pass by giving the run"
                " signature=tk.Signature(logits=False)."
            )
            return self(model, device, replace(signature, logits=False), progress)
        details = {
            "labels": outputs.class_names(signature, overlap.classes),
            **overlap.by_class(),
            "samples": overlap.samples_by_class.tolist(),
            "empty_samples": len(self.file) - overlap.samples,
            "ignored_pixels": overlap.ignored_pixels,
            **self.file.details(signature, worst.listed()),
            "worst_cases": worst.listed(),
        }
        return Scores(overlap.metrics(), details, worst.arrays())

    def _size(self, image: torch.Tensor, sample: _Sample) -> int:
        # A batch also holds the samples as stored, which the signature may have shrunk.
        pixels = max(image[0].numel(), math.prod(sample.size or ()))
        return self.batch_size or min(BATCH_SIZE, _BATCH_PIXELS // pixels)

    def _samples(
        self, signature: Signature, volumes: bool | None
    ) -> Iterator[tuple[torch.Tensor, _Sample]]:
        signature = self.file.fed_by(signature)
        for index, pair in enumerate(self.file.pairs(signature)):
            image, mask = map(np.asarray, pair)
            if mask.ndim < 2 or mask.dtype.kind not in "biuf":
                raise InvalidInputError(
                    f"{self.file.describe(index)} has a label of {mask.dtype} values and shape"
                    f" {mask.shape}, which is not a mask. Choose the masks with --label."
                )
            size = None
            if (arranged := masks.channels_first(image, mask.shape, volumes)) is not None:
                image, size = arranged, arranged.shape[1:]
            tensor = model_input(image, signature, arranged=size is not None)
            yield tensor, _Sample(index, image, mask, size, tuple(tensor.shape[1:]))

    def _lacks_class_1(self, signature: Signature) -> bool:
        """One mask of 0 and 255 cannot tell whether 255 is its foreground, but the file can."""
        return not any(np.any(mask == 1) for _, mask in self.file.pairs(signature))

    def _truth(
        self,
        sample: _Sample,
        output: masks.Shape,
        classes: int,
        black_and_white: Callable[[], bool],
    ) -> NDArray[np.int16]:
        name, found = self.file.describe(sample.number), None
        if sample.size and _is_scaled(sample.input_size, output):
            found = masks.planes(sample.mask, sample.size)
        if found is None and (found := masks.planes(sample.mask, tuple(output))) is None:
            raise InvalidInputError(
                f"{name} has a mask of shape {sample.mask.shape} and an image of shape"
                f" {sample.image.shape}, for which the model scores {classes} classes at the size"
                f" {tuple(output)}. The mask needs that size, and the scores their classes first."
            )
        return masks.class_numbers(found, classes, black_and_white, name)

    def _check_both_sides(self, overlap: Overlap) -> None:
        """Refuse masks whose foreground or background may have been taken for unlabelled."""
        ignored = " Pixels of 255, -1 or -100 are not scored." if overlap.ignored_pixels else ""
        if not overlap.samples or (ignored and overlap.classes == 2 and not overlap.pixels[0]):
            lacking = "background" if overlap.samples else "foreground"
            raise InvalidInputError(
                f"No mask in {self.file.path} has any {lacking}.{ignored} Number the background 0,"
                f" and the model's other classes from 1 to {overlap.classes - 1}."
            )


def _takes_volumes(model: torch.nn.Module) -> bool | None:
    """Whether its convolutions are 3-D. None if it has none."""
    axes = {parameter.ndim for parameter in model.parameters()} & {4, 5}
    return 5 in axes if axes else None


def _is_scaled(given: masks.Shape, output: masks.Shape) -> bool:
    """Whether the output covers the input at one stride. A cropped one must not be stretched."""
    stride = max(round(given[0] / output[0]), 1)
    sides = zip(given, output, strict=False)
    return len(given) == len(output) and all(abs(a / stride - b) < 1 for a, b in sides)


def _prediction(
    scores: torch.Tensor, size: masks.Shape, signature: Signature, index: int
) -> NDArray[np.int16]:
    """Each pixel's class, from one sample's scores, which are first brought to the mask's size."""
    if scores.shape[1:] != size:
        mode = "bilinear" if len(size) == 2 else "trilinear"
        scores = interpolate(scores[None].float(), size, mode=mode)[0]
    best, classes = scores.max(0)
    if best.isnan().any():
        raise outputs.diverged(index)
    if len(scores) == 1:
        classes = best >= (0 if signature.logits else 0.5)
    return classes.to("cpu", torch.int16).numpy()
