"""Score a classifier on the samples of an HDF5 file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import InvalidInputError
from tensorkeep.evaluate import outputs
from tensorkeep.evaluate.inference import Amp, predict
from tensorkeep.evaluate.inputs import model_input
from tensorkeep.evaluate.labelled_file import BATCH_SIZE, LabelledFile, batches
from tensorkeep.evaluate.scores import WORST_SAMPLES, Scores
from tensorkeep.tasks import Progress
from tensorkeep.weights.signature import Signature

MAX_CONFUSION_CLASSES = 1000


@dataclass(frozen=True)
class Classification:
    """Scores a model against the labels in `data`. `input` defaults to the signature's."""

    data: str | os.PathLike[str]
    input: str | None = None
    label: str = "label"
    batch_size: int = BATCH_SIZE
    amp: Amp = False

    @cached_property
    def file(self) -> LabelledFile:
        return LabelledFile(self.data, self.input, self.label)

    def check(self, signature: Signature) -> None:
        """Read the first batch, to raise early an error that every checkpoint would run into."""
        next(batches(self._samples(signature), lambda *_: 1))

    def __call__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        signature: Signature,
        progress: Progress | None = None,
    ) -> Scores:
        self.file.refresh()
        truths: list[torch.Tensor] = []
        guesses, losses, done = [], [], 0
        for inputs, labels in batches(self._samples(signature), lambda *_: self.batch_size):
            output = predict(model, inputs, device, self.amp)
            scores = _log_probabilities(output, len(inputs), signature)
            classes = scores.shape[1]
            self._check_range(labels, classes, done)
            truths.append(torch.tensor(labels))
            # argmax treats NaN as the greatest score, so mark such a sample with -1 instead.
            guesses.append(torch.where(scores.isnan().any(1), -1, scores.argmax(1)))
            losses.append(-scores.gather(1, truths[-1][:, None])[:, 0])
            done += len(labels)
            if progress:
                progress(done, len(self.file))

        truth, guess, loss = map(torch.cat, (truths, guesses, losses))
        if (guess < 0).any():
            raise outputs.diverged(int(guess.argmin()))
        worst = _worst(truth, guess, loss)
        return Scores(
            {
                "eval/accuracy": float((truth == guess).double().mean()),
                "eval/loss": float(loss.mean()),
            },
            {
                **_confusion(truth, guess, classes, signature),
                **self.file.details(signature, worst),
                "worst": worst,
            },
        )

    def _samples(self, signature: Signature) -> Iterator[tuple[torch.Tensor, int]]:
        signature = self.file.fed_by(signature)
        names = {name: position for position, name in enumerate(signature.labels)}
        for index, (image, label) in enumerate(self.file.pairs(signature)):
            yield model_input(image, signature), self._class(label, names, index)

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
            f"{self.file.describe(index)} has the label {shown}. A label is a class number,"
            " a one-hot vector or one of the names in the signature's labels."
        )

    def _check_range(self, labels: list[int], classes: int, first: int) -> None:
        for index, label in enumerate(labels, start=first):
            if not 0 <= label < classes:
                raise InvalidInputError(
                    f"{self.file.describe(index)} has the label {label}, but the model scores"
                    f" {classes} classes. Number them from 0 to {classes - 1}."
                )


def _log_probabilities(output: Any, batch: int, signature: Signature) -> torch.Tensor:
    scores = outputs.class_scores(output, signature.output).detach().to("cpu").double()
    shape = tuple(scores.shape)
    if shape[:1] != (batch,) or sum(length > 1 for length in shape[1:]) > 1:
        raise InvalidInputError(
            f"The class scores have shape {shape}, not ({batch}, classes). Name the right output"
            " in the signature, or score with a function of your own: --fn pkg.mod:evaluate."
        )
    scores = scores.reshape(batch, -1)
    outputs.check_scores(scores, signature)
    if scores.shape[1] == 1:  # A binary classifier gives the score of class 1 alone.
        other = torch.zeros_like(scores) if signature.logits else 1 - scores
        scores = torch.cat([other, scores], 1)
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
    return {"labels": outputs.class_names(signature, classes), "confusion": matrix}


def _worst(truth: torch.Tensor, guess: torch.Tensor, loss: torch.Tensor) -> list[dict[str, Any]]:
    """The samples with the highest loss."""
    finite = loss.nan_to_num()  # JSON has no infinity.
    return [
        {"index": i, "label": int(truth[i]), "predicted": int(guess[i]), "loss": float(finite[i])}
        for i in finite.argsort(descending=True, stable=True)[:WORST_SAMPLES].tolist()
    ]
