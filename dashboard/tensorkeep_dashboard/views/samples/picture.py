"""An image with its overlays, and the controls that say how it looks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import streamlit as st

from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import note
from tensorkeep_dashboard.components.markup import Html, concat, tag
from tensorkeep_dashboard.views.samples import pixels
from tensorkeep_dashboard.views.samples.fields import Field
from tensorkeep_dashboard.views.samples.plane import Plane, channel_choices

_MAX_ADJACENCY = 2000
_CHANNELS = {"last": "Last", "first": "First", "none": "None"}


@dataclass(frozen=True)
class Look:
    """How to draw an image.

    `cover` (a mask or a heat map), `points` and `lines` are the names of fields to lay over it,
    so that one look fits every sample.
    """

    channels: str = ""
    across: int | None = None
    positions: Mapping[int, int] | None = None
    bgr: bool = False
    colour_map: str = "gray"
    low: float | None = None
    high: float | None = None
    cover: str = ""
    opacity: float = 0.7
    points: str = ""
    xy: bool = False
    lines: str = ""

    def plane(self, image: Field) -> Plane:
        choices = channel_choices(image.shape)
        channels = self.channels if self.channels in choices else choices[0]
        return Plane(image.shape, channels, self.across, self.positions or {})


def draw(
    image: Field, fields: Mapping[str, Field], look: Look, *, height: int, thumbnail: bool = False
) -> Html:
    plane = look.plane(image)
    if thumbnail:
        plane = replace(plane, side=2 * height)
    values = plane.read(image)
    low, high = pixels.value_range(values, image.node.dtype or "")
    window = (low if look.low is None else look.low, high if look.high is None else look.high)
    rgba = pixels.colour(values, window, colour_map=look.colour_map, bgr=look.bgr)
    img = "img.coarse" if max(rgba.shape[:2]) < height else "img"
    layers = [tag(img, src=pixels.png(rgba), alt=image.name)]
    rows, columns = plane.spans

    if look.cover in fields and plane.covers(fields[look.cover]):
        source = pixels.png(pixels.cover(plane.read_cover(fields[look.cover])))
        layers.append(tag(img, src=source, alt=look.cover, style=f"opacity:{look.opacity}"))
    if look.points in fields and _are_points(points := fields[look.points]):
        lines = fields.get(look.lines)
        adjacency = lines.numbers() if lines and _connects(lines, points) else None
        places = points.numbers()[:, :: -1 if look.xy else 1]
        layers.append(
            tag(
                "img",
                src=pixels.marks(places, adjacency, rows, columns, bold=thumbnail),
                alt=points.name,
            )
        )

    aspect = min(max((columns.stop - columns.start) / (rows.stop - rows.start), 1 / 8), 8)
    style = f"aspect-ratio:{aspect:.4f};width:min(100%,{height * aspect:.0f}px)"
    picture = tag("div.picture", *layers, style=style)
    if thumbnail:
        return picture
    ramp = pixels.ramp(look.colour_map if values.shape[-1] == 1 else "gray")
    scale = concat(
        words.number(window[0]), tag("img", src=pixels.png(ramp), alt=""), words.number(window[1])
    )
    return concat(picture, tag("div.scale.note", scale))


def controls(image: Field, fields: Mapping[str, Field]) -> Look:
    look = _axes(image)
    plane = look.plane(image)
    channel = set(range(len(image.shape))).difference(plane.spatial)
    if any(image.shape[axis] > 1 for axis in channel):
        look = replace(
            look, bgr=url.switch("Order", "order", {"rgb": "RGB", "bgr": "BGR"}) == "bgr"
        )
    else:
        look = replace(look, colour_map=url.select("Colour map", "colours", pixels.COLOUR_MAPS))
    low, high = (
        column.number_input(label, placeholder="auto", format="%g", **url.bind(n, url.number(n)))
        for column, label, n in zip(
            st.columns(2), ("Contrast from", "Contrast to"), ("low", "high"), strict=True
        )
    )
    others = {name: other for name, other in fields.items() if name != image.name}
    return _overlays(replace(look, low=low, high=high), plane, others)


def _axes(image: Field) -> Look:
    """Draw the controls that say which axes are the channels, and where a volume is cut."""
    choices = channel_choices(image.shape)
    look = Look()
    if len(choices) > 1:
        look = Look(url.switch("Channels", "channels", {c: _CHANNELS[c] for c in choices}))
    if len(choices) > 2:
        note("The first or the last axis could hold the channels. Choose the right one.")
    spatial = look.plane(image).spatial
    if len(spatial) > 2:
        axes = {str(axis): f"Axis {axis}" for axis in spatial[-3:]}
        look = replace(look, across=int(url.switch("Slice along", "across", axes)))
    plane = look.plane(image)
    labels = {axis: f"Slice of axis {axis}" for axis in spatial if axis not in plane.axes}
    if plane.windowed:
        note("This image is too large to read whole, so a window of it is shown.")
        labels |= dict(zip(plane.axes, ("First row", "First column"), strict=True))
    elif max(span.step for span in plane.spans) > 1:
        note(f"Thinned out to {words.shape([len(span) for span in plane.spans])} pixels.")
    positions = {
        axis: url.slider(label, f"axis{axis}", image.shape[axis], plane.position(axis))
        for axis, label in labels.items()
    }
    return replace(look, positions=positions)


def _overlays(look: Look, plane: Plane, others: Mapping[str, Field]) -> Look:
    def choose(label: str, name: str, names: list[str], *, default: bool) -> str:
        if not names:
            return ""
        first = names[0] if default else ""
        return url.select(label, name, ["", *names], default=first, text=lambda n: n or "None")

    covers = [name for name, other in others.items() if plane.covers(other)]
    if cover := choose("Mask or heat map", "overlay", covers, default=False):
        look = replace(look, cover=cover, opacity=url.fraction("Opacity", "opacity", look.opacity))
    candidates = [name for name, other in others.items() if _are_points(other)]
    if points := choose("Points", "points", candidates, default=True):
        order = url.switch("Points are", "coordinates", {"rc": "Row, column", "xy": "x, y"})
        matrices = [name for name, other in others.items() if _connects(other, others[points])]
        lines = choose("Lines", "lines", matrices, default=True)
        look = replace(look, points=points, xy=order == "xy", lines=lines)
    return look


def _are_points(field: Field) -> bool:
    readable = field.node.numeric and not field.node.problem
    return readable and field.shape[1:] == (2,) and field.shape[0] <= pixels.MAX_POINTS


def _connects(field: Field, points: Field) -> bool:
    """Whether `field` can be an adjacency matrix of `points`."""
    count = points.shape[0]
    readable = field.node.numeric and not field.node.problem and field.name != points.name
    return readable and field.shape == (count, count) and count <= _MAX_ADJACENCY
