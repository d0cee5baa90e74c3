"""How to feed a model and read its output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from tensorkeep.errors import InvalidInputError

CHANNELS = {"GRAYSCALE": 1, "GRAYSCALE_FLOAT16": 1, "RGB": 3, "BGR": 3}


@dataclass(frozen=True, kw_only=True)
class Signature:
    """The image that a classifier takes, and where its output holds the class scores.

    Give one to `Registry.start_run`, and `tensorkeep eval` can score the run's checkpoints. Each
    sample is converted to the layout, resized, and given to the model as
    `(pixel * scale - mean) / std`, channels first. Colour samples are taken to be RGB.

    All arguments are keywords, and each becomes a read-only attribute. Sequences become tuples.

    Args:
        input: The input's name, which is also the default field of the samples.
        layout: `"GRAYSCALE"`, `"GRAYSCALE_FLOAT16"`, `"RGB"` or `"BGR"`, in upper or lower case.
            None keeps the samples' own channels, unless `shape` is given.
        size: (height, width), or one int for both. None keeps the samples' own size, unless
            `shape` is given.
        shape: The input's shape, as (1, channels, height, width). It sets `size`, and without a
            `layout` it means GRAYSCALE for one channel and RGB for three.
        scale: What each pixel is multiplied by, such as 1 / 255. Not 0.
        mean: What is subtracted after scaling: one number, or one for each channel in the
            layout's order.
        std: What the result is divided by, in the same form as `mean`. Not 0.
        output: The key, attribute or position of the class scores, for a model that returns more
            than a tensor. None takes the last tensor.
        logits: False if the scores are probabilities.
        labels: The class names, in the order of the scores. By default classes go by number.

    Raises:
        InvalidInputError: A value cannot be used, or `shape` contradicts `layout` or `size`.

    Example:
        signature = tk.Signature(layout="RGB", size=224, scale=1 / 255, labels=["cat", "dog"])
        run = registry.start_run("pets", signature=signature)
    """

    input: str = "image"
    layout: str | None = None
    size: int | Sequence[int] | None = None
    shape: Sequence[int] | None = None
    scale: float = 1.0
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    output: str | int | None = None
    logits: bool = True
    labels: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.input, str):
            raise self._refuse("input", "a name")
        if self.layout is not None:
            if str(self.layout).upper() not in CHANNELS:
                raise self._refuse("layout", f"one of {', '.join(CHANNELS)}")
            self._set("layout", self.layout.upper())
        if self.size is not None:
            size = _items(self.size) or (self.size, self.size)
            if len(size) != 2 or not all(map(_is_length, size)):
                raise self._refuse("size", "a positive int or (height, width)")
            self._set("size", tuple(map(int, size)))
        if self.shape is not None:
            self._declare(_items(self.shape))
        if not _is_finite(self.scale) or self.scale == 0:
            raise self._refuse("scale", "a number other than 0")
        self._set("scale", float(self.scale))
        self._per_channel("mean")
        if 0 in self._per_channel("std"):
            raise self._refuse("std", "numbers other than 0")
        if not isinstance(self.output, str | int | None):
            raise self._refuse("output", "a name or a position")
        if not isinstance(self.logits, bool):
            raise self._refuse("logits", "True or False")
        labels = tuple(map(str, _items(self.labels)))
        if not hasattr(self.labels, "__len__") or len(labels) != len(self.labels):
            raise self._refuse("labels", "a list of class names")
        self._set("labels", labels)

    def to_dict(self) -> dict[str, Any]:
        """Convert the signature to plain JSON values.

        Returns:
            Every field by its name, with lists in place of tuples. `from_dict` reads it back.
        """
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Make a signature from the result of `to_dict`, or from a section of a config.

        Args:
            values: Fields by name. Those that are left out have their defaults.

        Returns:
            The `Signature`.

        Raises:
            InvalidInputError: A key is not a field, or a value cannot be used.

        Example:
            signature = tk.Signature.from_dict({"layout": "GRAYSCALE", "size": [28, 28]})
        """
        known = [field.name for field in fields(cls)]
        for key in values:
            if key not in known:
                raise InvalidInputError(
                    f"A signature has no field {key!r}. Its fields are {', '.join(known)}."
                )
        return cls(**values)

    def _declare(self, shape: tuple[Any, ...]) -> None:
        """Check `shape` against `layout` and `size`, and fill in whichever was left out."""
        if not shape or not all(map(_is_length, shape)):
            raise self._refuse("shape", "positive ints, as (1, 3, 224, 224)")
        shape = tuple(map(int, shape))
        layout = self.layout or ("GRAYSCALE" if shape[-3:-2] == (1,) else "RGB")
        channels = CHANNELS[layout]
        size = _items(self.size)
        if len(shape) != 4 or shape != (1, channels, *(size or shape[2:])):
            height, width = size or ("H", "W")
            raise InvalidInputError(
                f"Input {self.input!r} is declared with shape {shape}, but an image in the {layout}"
                f" layout has shape (1, {channels}, {height}, {width}). Correct one of them."
            )
        self._set("layout", layout)
        self._set("shape", shape)
        self._set("size", shape[2:])

    def _per_channel(self, name: str) -> tuple[float, ...]:
        """Check `mean` or `std`, store it as a float or a tuple, and return its numbers."""
        given = getattr(self, name)
        values = _items(given) or (given,)
        channels = CHANNELS[self.layout] if self.layout else 3
        if len(values) not in (1, channels) or not all(map(_is_finite, values)):
            raise self._refuse(name, f"one number, or one for each channel ({channels})")
        values = tuple(map(float, values))
        self._set(name, values if len(values) > 1 else values[0])
        return values

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _refuse(self, name: str, wanted: str) -> InvalidInputError:
        return InvalidInputError(
            f"The signature of input {self.input!r} has {name}={getattr(self, name)!r}."
            f" Give {wanted}."
        )


def _items(value: Any) -> tuple[Any, ...]:
    """The items of a list, tuple, array or tensor; none for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(value) if isinstance(value, list | tuple | range) else ()


def _is_length(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
