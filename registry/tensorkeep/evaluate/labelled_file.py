"""Read inputs and their labels from an HDF5 file, in batches."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.evaluate.fingerprint import fingerprint
from tensorkeep.samples.hdf5_file import FileVersion, version_of
from tensorkeep.samples.inspector import Inspector
from tensorkeep.samples.sequence import Samples
from tensorkeep.weights.signature import Signature

log = logging.getLogger("tensorkeep")

BATCH_SIZE = 64
T = TypeVar("T")


@dataclass
class LabelledFile:
    """An `input` such as "/val/image" also chooses the group that holds the samples."""

    path: str | os.PathLike[str]
    input: str | None = None
    label: str = "label"
    _version: FileVersion | None = None

    def __len__(self) -> int:
        return len(self._samples)

    def refresh(self) -> None:
        """Find the samples anew if the file was written since: a watcher may outlive its data."""
        if version_of(self._absolute) != self._version:
            vars(self).pop("_samples", None)

    def holds_masks(self) -> bool:
        """Whether the first label has a value for each pixel, rather than one class."""
        with self._samples as samples:
            first = samples[0] if len(samples) else {}
        return np.asarray(first.get(self._name(self.label), 0)).squeeze().ndim > 1

    def fed_by(self, signature: Signature) -> Signature:
        """The signature, with the name of the input that is used."""
        return replace(signature, input=self.input or signature.input)

    def pairs(self, signature: Signature) -> Iterator[tuple[Any, Any]]:
        """Each sample's input and label, as they are stored."""
        if not len(self):
            raise InvalidInputError(f"{self.path} holds no samples to score.")
        with self._samples as samples:
            for index, sample in enumerate(samples):
                yield (
                    self._field(sample, self.input or signature.input, "--input", index),
                    self._field(sample, self.label, "--label", index),
                )

    def describe(self, index: int) -> str:
        return f"Sample {index} of {self.path}"

    def details(self, signature: Signature, worst: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The file and the field that the indices of the `worst` samples refer to."""
        input = self.input or signature.input
        known = self._fingerprint(input, [each["index"] for each in worst])
        return {"data": str(self._absolute), "input": input, "fingerprint": known}

    def _fingerprint(self, input: str, indices: Sequence[int]) -> dict[str, Any] | None:
        """A failure is only a warning, since the scores matter more."""
        try:
            with Inspector(self.path) as file:
                fields = self._name(input), self._name(self.label)
                known = fingerprint(file, self._group, fields, indices)
        except TensorkeepError as error:
            reason = str(error)
        else:
            if self._version and version_of(self._absolute) == self._version:
                return {"size": self._version.size, **known}
            reason = "It was written to while it was scored."
        log.warning("The dashboard will not recognise %s. %s", self.path, reason)
        return None

    @property
    def _absolute(self) -> Path:
        return Path(self.path).expanduser().absolute()

    @property
    def _group(self) -> str:
        return posixpath.dirname(self.input) if self.input and self.input[0] == "/" else "/"

    @cached_property
    def _samples(self) -> Samples:
        self._version = version_of(self._absolute)
        try:
            return Samples(self.path, group=self._group)
        except InvalidInputError as error:
            field = self.input or "image"
            message = re.sub(r"group='(.*)'", lambda m: f"--input {m[1]}/{field}", str(error))
            raise InvalidInputError(message) from error

    def _name(self, field: str) -> str:
        return field.removeprefix(posixpath.join(self._group, ""))

    def _field(self, sample: dict[str, Any], field: str, flag: str, index: int) -> Any:
        if (name := self._name(field)) not in sample:
            raise InvalidInputError(
                f"{self.describe(index)} has no field {name!r}. Its fields are"
                f" {', '.join(sample)}; choose one with {flag}."
            )
        return sample[name]


def batches(
    pairs: Iterable[tuple[torch.Tensor, T]], size: Callable[[torch.Tensor, T], int]
) -> Iterator[tuple[list[torch.Tensor], list[T]]]:
    """Inputs in batches of `size(input, label)`, which end early where the shape changes."""
    inputs: list[torch.Tensor] = []
    labels: list[T] = []
    for image, label in pairs:
        if inputs and (len(inputs) >= size(image, label) or image.shape != inputs[0].shape):
            yield inputs, labels
            inputs, labels = [], []
        inputs.append(image)
        labels.append(label)
    yield inputs, labels
