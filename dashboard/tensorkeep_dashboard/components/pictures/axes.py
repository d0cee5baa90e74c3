"""What the axes of an array mean, and whether two arrays describe the same pixels."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

Shape = tuple[int, ...]

# Where channels can lie, counted from the end: H×W×C, C×H×W and C×D×H×W.
_PLACES = {"last": 1, "first": 3, "volume": 4}
_FEW_CHANNELS = 4
_MANY_CHANNELS = 32


@dataclass(frozen=True)
class Axes:
    """One reading of a shape. `channels` is a key of `_PLACES`, or `none`."""

    shape: Shape
    channels: str = "none"

    @property
    def channel_axis(self) -> int | None:
        return None if self.channels == "none" else len(self.shape) - _PLACES[self.channels]

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    @property
    def spatial(self) -> list[int]:
        """The axes that place a pixel. Any before the last three count images or times."""
        others = [axis for axis in range(len(self.shape)) if axis != self.channel_axis]
        long = [axis for axis in others if self.shape[axis] > 1]
        return long if len(long) > 1 else others[-2:]

    @property
    def grid(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.spatial)

    @property
    def is_volume(self) -> bool:
        return len(self.spatial) > 2

    @property
    def depth(self) -> int:
        """Which of a volume's three axes counts its slices: 0 in D×H×W, and 2 in H×W×D."""
        if not self.is_volume:
            return 0
        first, middle, last = self.grid[-3:]
        flat = last < middle and middle / last > max(first / middle, middle / first)
        return 2 if flat or first == middle != last else 0

    @property
    def letters(self) -> str:
        """One for each axis of `grid`."""
        return ("HWD" if self.depth else "DHW").rjust(len(self.grid), "N")[-len(self.grid) :]

    def __str__(self) -> str:
        letters = dict(zip(self.spatial, self.letters, strict=True))
        return "×".join(
            "C" if axis == self.channel_axis else letters.get(axis, "1")
            for axis in range(len(self.shape))
        )


def readings(shape: Shape, beside: Iterable[Shape] = ()) -> list[Axes]:
    """The plausible readings of a shape, the likeliest first.

    `beside` has the shapes of the sample's other fields: a D×H×W label shows that the remaining
    axis of its image holds the channels, however many they are.
    """
    others = {other for other in beside if len(other) > 1}
    grids = {
        axes.grid
        for other in others - {shape}
        for axes in possible(other)
        if axes.channel_count <= _MANY_CHANNELS
    }

    def rank(axes: Axes) -> int:
        confirmed = axes.grid in grids
        if axes.channel_axis is None:
            return 2 if confirmed or shape in others else 4
        if axes.channel_count <= _FEW_CHANNELS:
            return 0 if confirmed else 1
        return 3 if confirmed else 5

    found = sorted(possible(shape), key=rank)
    return [axes for axes in found if rank(axes) < 5 or axes.channel_count <= _MANY_CHANNELS]


def fit(shape: Shape, image: Axes) -> Axes | None:
    """The reading under which an array covers the image, in its size or else in its proportions."""
    alike = sorted(possible(shape), key=lambda axes: axes.channels != image.channels)
    exact = (axes for axes in alike if axes.grid == image.grid)
    scaled = (axes for axes in readings(shape)[:2] if _proportional(axes.grid, image.grid))
    return next(exact, None) or next(scaled, None)


def possible(shape: Shape) -> Iterator[Axes]:
    # Leading axes of length 1 only wrap the array, as a batch of one does.
    rank = len(shape) - next((i for i, size in enumerate(shape) if size > 1), len(shape))
    yield from (Axes(shape, name) for name, place in _PLACES.items() if rank >= max(place, 3))
    yield Axes(shape)


def _proportional(grid: Shape, image: Shape) -> bool:
    """Whether two axes are scaled alike. A volume's third may differ, as thick slices do."""
    if len(grid) != len(image) or grid[:-3] != image[:-3]:
        return False
    pairs = list(zip(grid[-3:], image[-3:], strict=True))
    if any(own < full for own, full in pairs) and any(own > full for own, full in pairs):
        return False
    # A stride rounds each side by up to one pixel.
    return any(
        math.isclose(a / b, c / d, abs_tol=1 / b + 1 / d, rel_tol=0) and a != b and c != d
        for (a, b), (c, d) in combinations(pairs, 2)
    )
