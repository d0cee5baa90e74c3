"""Score a classifier on the samples of an HDF5 file."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate.inputs import model_input
from tensorkeep.evaluate.outputs import class_scores
from tensorkeep.samples.sequence import Samples
from tensorkeep.tasks import Progress
from tensorkeep.weights.signature import Signature

WORST_SAMPLES = 32
MAX_CONFUSION_CLASSES = 1000


@dataclass(frozen=True)
class Scores:
    """Metrics to record on a checkpoint, and details as plain JSON values."""

    metrics: dict[str, float]
    details: dict[str, Any] | None = None


@dataclass(frozen=True)
class Classification:
    """Scores a model against the labels in `data`. `input` defaults to the signature's.

    An `input` such as "/val/image" also chooses the group that holds the samples.
    """

    data: str | os.PathLike[str]
    input: str | None = None
    label: str = "label"
    batch_size: int = 64
    amp: bool = False

    def check(self, signature: Signature) -> None:
        """Read the first batch, to raise early an error that every checkpoint would run into."""
        with self._samples as samples:
            next(self._batches(samples, signature, 1))

    @property
    def _group(self) -> str:
        return posixpath.dirname(self.input) if self.input and self.input[0] == "/" else "/"

    @cached_property
    def _samples(self) -> Samples:
        try:
            return Samples(self.data, group=self._group)
        except InvalidInputError as error:
            field = self.input or "image"
            message = re.sub(r"group='(.*)'", lambda m: f"--input {m[1]}/{field}", str(error))
            raise InvalidInputError(message) from error

    def __call__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        signature: Signature,
        progress: Progress | None = None,
    ) -> Scores:
        floats = (p.dtype for p in model.parameters() if p.is_floating_point())
        dtype = next(floats, None)
        truths: list[torch.Tensor] = []
        guesses, losses, done = [], [], 0
        model.eval()
        with self._samples as samples, torch.no_grad():
            for inputs, labels in self._batches(samples, signature, self.batch_size):
                with torch.autocast(device.type, enabled=self.amp):
                    output = model(inputs.to(device, dtype))
                scores = _log_probabilities(output, len(inputs), signature)
                classes = scores.shape[1]
                self._check_range(labels, classes, done)
                truths.append(torch.tensor(labels))
                # argmax treats NaN as the greatest score, so mark such a sample with -1 instead.
                guesses.append(torch.where(scores.isnan().any(1), -1, scores.argmax(1)))
                losses.append(-scores.gather(1, truths[-1][:, None])[:, 0])
                done += len(labels)
                if progress:
                    progress(done, len(samples))

        truth, guess, loss = map(torch.cat, (truths, guesses, losses))
        if (guess < 0).any():
            raise InvalidInputError(
                f"The model gives NaN or infinite scores for sample {int(guess.argmin())}."
                " Its weights may have diverged, or the sample holds NaN."
            )
        return Scores(
            {
                "eval/accuracy": float((truth == guess).double().mean()),
                "eval/loss": float(loss.mean()),
            },
            {
                **_confusion(truth, guess, classes, signature),
                "data": str(Path(self.data).expanduser().absolute()),
                "input": self.input or signature.input,
                "worst": _worst(truth, guess, loss),
            },
        )

    def _batches(
        self, samples: Samples, signature: Signature, size: int
    ) -> Iterator[tuple[torch.Tensor, list[int]]]:
        """Yield inputs and labels. A batch ends early where the next image has another shape."""
        if not len(samples):
            raise InvalidInputError(f"{self.data} holds no samples to score.")
        signature = replace(signature, input=self.input or signature.input)
        names = {name: position for position, name in enumerate(signature.labels)}
        inputs: list[torch.Tensor] = []
        labels: list[int] = []
        for index, sample in enumerate(samples):
            image = model_input(self._field(sample, signature.input, "--input", index), signature)
            if inputs and (len(inputs) == size or image.shape != inputs[0].shape):
                yield torch.stack(inputs), labels
                inputs, labels = [], []
            inputs.append(image)
            labels.append(
                self._class(self._field(sample, self.label, "--label", index), names, index)
            )
        yield torch.stack(inputs), labels

    def _field(self, sample: dict[str, Any], name: str, flag: str, index: int) -> Any:
        name = name.removeprefix(posixpath.join(self._group, ""))
        if name not in sample:
            raise InvalidInputError(
                f"Sample {index} of {self.data} has no field {name!r}. Its fields are"
                f" {', '.join(sample)}; choose one with {flag}."
            )
        return sample[name]

    def _class(self, label: Any, names: dict[str, int], index: int) -> int:
        """The class number for a label, which is a number, a class name or a one-hot vector."""
        array = np.asarray(label).squeeze()
        value = array.item() if array.ndim == 0 else array
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str) and value in names:
            return names[value]
        if isinstance(value, int | float) and float(value).is_integer():
            return int(value)
        if array.ndim == 1 and np.count_nonzero(array) == 1 and (array == 1).any():
            return int(array.argmax())
        shown = f"of shape {array.shape}" if array.ndim else repr(value)
        raise InvalidInputError(
            f"Sample {index} of {self.data} has the label {shown}. A label is a class number,"
            " a one-hot vector or one of the names in the signature's labels."
        )

    def _check_range(self, labels: list[int], classes: int, first: int) -> None:
        for index, label in enumerate(labels, start=first):
            if not 0 <= label < classes:
                raise InvalidInputError(
                    f"Sample {index} of {self.data} has the label {label}, but the model scores"
                    f" {classes} classes. Number them from 0 to {classes - 1}."
                )


def _log_probabilities(output: Any, batch: int, signature: Signature) -> torch.Tensor:
    scores = class_scores(output, signature.output).to("cpu").double()
    shape = tuple(scores.shape)
    if shape[:1] != (batch,) or sum(length > 1 for length in shape[1:]) > 1:
        raise InvalidInputError(
            f"The class scores have shape {shape}, not ({batch}, classes). Name the right output"
            " in the signature, or score with a function of your own: --fn pkg.mod:evaluate."
        )
    scores = scores.reshape(batch, -1)
    if not signature.logits and ((scores < 0) | (scores > 1.01)).any():
        raise InvalidInputError(
            "The signature says that the scores are probabilities, but some are outside 0 to 1."
            " Set logits=True."
        )
    if scores.shape[1] == 1:  # A binary classifier gives the score of class 1 alone.
        other = torch.zeros_like(scores) if signature.logits else 1 - scores
        scores = torch.cat([other, scores], 1)
    if signature.labels and len(signature.labels) != scores.shape[1]:
        raise InvalidInputError(
            f"The signature has {len(signature.labels)} labels, but the model scores"
            f" {scores.shape[1]} classes. Give one label for each."
        )
    # A probability rounded to 0 would make the mean loss infinite.
    return scores.log_softmax(1) if signature.logits else scores.clamp_min(1e-12).log()


def _confusion(
    truth: torch.Tensor, guess: torch.Tensor, classes: int, signature: Signature
) -> dict[str, Any]:
    """The confusion matrix: a row for each true class and a column for each predicted one."""
    matrix = []
    if classes <= MAX_CONFUSION_CLASSES:
        counts = torch.bincount(truth * classes + guess, minlength=classes**2)
        matrix = counts.reshape(classes, classes).tolist()
    return {"labels": list(signature.labels or map(str, range(classes))), "confusion": matrix}


def _worst(truth: torch.Tensor, guess: torch.Tensor, loss: torch.Tensor) -> list[dict[str, Any]]:
    """The samples with the highest loss."""
    finite = loss.nan_to_num()  # JSON has no infinity.
    return [
        {"index": i, "label": int(truth[i]), "predicted": int(guess[i]), "loss": float(finite[i])}
        for i in finite.argsort(descending=True, stable=True)[:WORST_SAMPLES].tolist()
    ]
