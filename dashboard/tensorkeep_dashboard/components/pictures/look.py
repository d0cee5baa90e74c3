"""How an image is drawn, and what is laid over it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorkeep_dashboard.components.pictures.axes import Axes, fit, possible, readings
from tensorkeep_dashboard.components.pictures.fields import MASK_WORDS, Field
from tensorkeep_dashboard.components.pictures.plane import Plane
from tensorkeep_dashboard.components.pictures.survey import Kind, survey

Channel = int | Literal["colour", "each"]


@dataclass(frozen=True)
class Look:
    """How to draw an image. It names no field, so one look suits many samples and files.

    Whatever is None or empty is guessed from the image.

    Attributes:
        channels: Where the channels lie, as in `Axes`.
        along: The axis to slice, as in `Plane`.
        positions: Where to cut, as in `Plane`.
        channel: The one to show; or all of them, as colour or side by side.
        colour_map: One of `pixels.COLOUR_MAPS`, or `labels` to draw the image as a mask.
        low: With `high`, the contrast window.
    """

    channels: str = ""
    along: int | None = None
    positions: Mapping[int, int] = field(default_factory=dict)
    channel: Channel | None = None
    bgr: bool = False
    colour_map: str = ""
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, image: Field, beside: Iterable[Field] = ()) -> "Look":
        """The default look. The sample's other fields help to tell where the channels are."""
        return cls(readings_of(image, beside)[0].channels)

    def plane(self, image: Field) -> Plane:
        chosen = (axes for axes in possible(image.shape) if axes.channels == self.channels)
        return Plane(next(chosen, readings(image.shape)[0]), self.along, self.positions)

    def channel_of(self, image: Field) -> Channel:
        axes = self.plane(image).axes
        count, photo = axes.channel_count, image.node.dtype == "uint8"
        if self.channel is None or (self.channel == "colour" and count not in (3, 4)):
            # Three or four channels of a volume, and four of floats, are a scan's modalities.
            rgb = count == 3 and (photo or not axes.is_volume or axes.channels == "first")
            rgba = count == 4 and photo and not axes.is_volume
            return "colour" if (rgb or rgba) and axes.channels != "volume" else 0
        return min(self.channel, count - 1) if isinstance(self.channel, int) else self.channel

    def colour_map_of(self, image: Field) -> str:
        if self.colour_map:
            return self.colour_map
        named = image.node.labels or image.named(*MASK_WORDS, "pred")
        return "labels" if named and survey(image, self.plane(image)).kind != "heat" else "gray"

    def fits(self, image: Field, other: Field) -> Axes | None:
        """How `other` lies over the image; None if it cannot."""
        return fit(other.shape, self.plane(image).axes) if "image" in other.views else None

    def following(self, image: Field, other: Field) -> "Look | None":
        """The look that cuts `other` where this one cuts the image; None if it does not fit."""
        if not (axes := self.fits(image, other)):
            return None
        plane = self.plane(image).through(axes)
        return Look(axes.channels, plane.along, plane.positions)

    def at_fullest(self, image: Field, mask: Field) -> "Look":
        """This look, in the slice of a volume where the mask marks the most."""
        plane, axes = self.plane(image), self.fits(image, mask)
        if plane.across is None or axes is None:
            return self
        own = plane.through(axes)
        own = replace(own, positions={**own.positions, plane.across: survey(mask, own).fullest})
        fullest = own.through(plane.axes).position(plane.across)
        return replace(self, positions={**self.positions, plane.across: fullest})


@dataclass(frozen=True)
class Overlay:
    """A field to lay over an image, of any file. Whatever is None is guessed from its values.

    Attributes:
        kind: `mask` colours each label; of several channels, the greatest is the label. `regions`
            colours each channel, and they may overlap. `heat` fades with the value.
        channel: The one that a heat map shows.
        low: With `high`, the scale of a heat map.
        outline: Whether to draw only the borders of a mask.
        names: What the legend calls each label.
    """

    field: Field
    kind: Kind | None = None
    channel: int = 0
    low: float | None = None
    high: float | None = None
    opacity: float = 0.5
    outline: bool = False
    names: Mapping[int, str] | None = None


@dataclass(frozen=True)
class Marks:
    """N×2 points as row and column, or with `xy` the other way, and an N×N matrix of lines."""

    points: Field
    lines: Field | None = None
    xy: bool = False


def readings_of(image: Field, beside: Iterable[Field]) -> list[Axes]:
    others = (other for other in beside if other != image and other.views[:1] == ("image",))
    return readings(image.shape, (other.shape for other in others))
