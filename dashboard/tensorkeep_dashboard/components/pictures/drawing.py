"""An image with what lies over it, as markup."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tensorkeep_dashboard.components import words
from tensorkeep_dashboard.components.markup import Html, tag
from tensorkeep_dashboard.components.pictures import pixels
from tensorkeep_dashboard.components.pictures.fields import Field
from tensorkeep_dashboard.components.pictures.legends import Key, Label, Scale
from tensorkeep_dashboard.components.pictures.look import Look, Marks, Overlay
from tensorkeep_dashboard.components.pictures.pixels import Rgba, Values
from tensorkeep_dashboard.components.pictures.plane import Plane
from tensorkeep_dashboard.components.pictures.survey import are_whole, survey

MAX_SIDE_BY_SIDE = 9


@dataclass(frozen=True)
class Picture:
    """`keys` say what the colours mean and what was left out. `legend` shows them."""

    html: Html
    keys: tuple[Key, ...]


def draw(
    image: Field, look: Look, *layers: Overlay | Marks, height: int, thumbnail: bool = False
) -> Picture:
    """Draw an image at most `height` pixels high. A thumbnail reads less, and has no gray scale."""
    plane, channel = look.plane(image), look.channel_of(image)
    colour_map = look.colour_map_of(image)
    if channel == "each" and not thumbnail and colour_map != "labels":
        return _side_by_side(image, look, layers, height)
    if thumbnail:
        plane = replace(plane, side=3 * height // 2)
    rows, columns = plane.spans
    keys: list[Key] = []
    if colour_map == "labels":
        kind = survey(image, plane).kind if plane.axes.channel_count > 1 else "mask"
        layers = (Overlay(image, "mask" if kind == "heat" else kind, opacity=1), *layers)
        rgba = np.array([[[0, 0, 0, 255]]], np.uint8)
    else:
        one = None if channel == "colour" else 0 if channel == "each" else channel
        values = plane.read(image, one)
        window = _window(image, look, plane, one, values, thumbnail=thumbnail)
        rgba = pixels.colour(values, window, colour_map=colour_map, bgr=look.bgr)
        if not thumbnail:
            peak = float(np.fmax.reduce(values[..., :3], None))
            beyond = peak if peak > window[1] else math.nan
            keys.append(Scale("", "gray" if one is None else colour_map, *window, beyond))
    img = "img.coarse" if max(len(rows), len(columns)) < height else "img"
    parts: list[Html | None] = [tag(img, src=pixels.png(rgba), alt=image.name)]

    for layer in layers:
        if isinstance(layer, Marks):
            parts.append(_marks(layer, plane, bold=thumbnail))
            continue
        cover, more = _cover(layer, image, look, plane, height)
        keys += more
        if cover is not None:
            style = f"opacity:{1 if layer.outline else layer.opacity}"
            parts.append(tag(img, src=pixels.png(cover), alt=layer.field.name, style=style))

    aspect = min(max((columns.stop - columns.start) / (rows.stop - rows.start), 1 / 8), 8)
    style = f"aspect-ratio:{aspect:.4f};width:min(100%,{height * aspect:.0f}px)"
    if not thumbnail and max(rows.step, columns.step) > 1:
        whole = words.shape([span.stop - span.start for span in (rows, columns)])
        keys.append(f"Thinned out from {whole} to {len(rows)}×{len(columns)} pixels.")
    return Picture(tag("div.picture", *parts, style=style), tuple(keys))


def heat_scale(overlay: Overlay, plane: Plane) -> tuple[float, float]:
    """Probabilities keep 0 to 1 and bytes 0 to 255, so that a faint map stays faint."""
    if overlay.low is not None and overlay.high is not None:
        return overlay.low, overlay.high
    found = survey(overlay.field, plane, overlay.channel)
    low, high = found.low, found.high
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif overlay.field.node.dtype == "uint8":
        low, high = 0, 255
    elif low == high:
        low, high = min(low, 0), max(high, 0)
    return _given(overlay.low, low), _given(overlay.high, high)


def _side_by_side(
    image: Field, look: Look, layers: tuple[Overlay | Marks, ...], height: int
) -> Picture:
    count = min(look.plane(image).axes.channel_count, MAX_SIDE_BY_SIDE)
    figures, keys = [], []
    for channel in range(count):
        picture = draw(image, replace(look, channel=channel), *layers, height=height)
        window, *others = picture.keys
        assert isinstance(window, Scale)
        caption = f"Channel {channel}: {words.number(window.low)} to {words.number(window.high)}"
        figures.append(tag("figure", picture.html, tag("figcaption.note", caption)))
        keys += others
    style = f"--columns:{2 if count in (2, 4) else 3}"
    return Picture(tag("div.channels", *figures, style=style), tuple(keys))


def _window(
    image: Field, look: Look, plane: Plane, channel: int | None, values: Values, *, thumbnail: bool
) -> tuple[float, float]:
    low, high = pixels.value_range(values, image.node.dtype or "")
    if plane.axes.is_volume and channel is not None:
        # Stretched to its own range, a slice of nothing but noise would glow.
        if not thumbnail:
            found = survey(image, plane, channel)
            low, high = (found.low, found.bright) if found.low < found.high else (low, high)
        elif low >= 0 and high <= 1:
            low, high = 0, 1
    return _given(look.low, low), _given(look.high, high)


def _marks(marks: Marks, plane: Plane, *, bold: bool) -> Html | None:
    points, lines = marks.points, marks.lines
    if not points.are_points:
        return None
    adjacency = lines.numbers() if lines and lines.connects(points) else None
    places = points.numbers()[:, :: -1 if marks.xy else 1]
    rows, columns = plane.spans
    return tag(
        "img", src=pixels.marks(places, adjacency, rows, columns, bold=bold), alt=points.name
    )


def _cover(
    overlay: Overlay, image: Field, look: Look, plane: Plane, height: int
) -> tuple[Rgba | None, list[Key]]:
    array = overlay.field
    axes = look.fits(image, array)
    if axes is None:
        shapes = f"{words.shape(array.shape)} does not fit {words.shape(image.shape)}"
        return None, [f"{array.name} is not drawn: {shapes}."]
    keys: list[Key] = []
    if axes.grid != plane.axes.grid:
        sizes = f"from {words.shape(axes.grid)} to {words.shape(plane.axes.grid)}"
        keys.append(f"{array.name} is resampled {sizes}.")
    kind = overlay.kind or survey(array, plane.through(axes)).kind
    if kind == "heat":
        values = plane.resample(array, axes, overlay.channel)[..., 0]
        scale = heat_scale(overlay, plane.through(axes))
        peak = float(np.fmax.reduce(values, None))
        return pixels.heat(values, scale), [Scale(array.name, "heat", *scale, peak), *keys]

    values = np.nan_to_num(plane.resample(array, axes))
    names = overlay.names or array.node.labels
    if kind == "mask" and values.shape[-1] > 1:
        masks = [values.argmax(-1)]
    elif kind == "mask" and are_whole(values):
        masks = [values[..., 0].clip(-(2**62), 2**62).astype(np.int64)]
    else:
        threshold = 0.5
        if not are_whole(values):
            threshold = 0 if survey(array, plane.through(axes)).low < 0 else 0.5
            keys.append(f"{array.name} is marked where it is above {threshold}.")
        masks = [(values[..., i] > threshold) * (i + 1) for i in range(values.shape[-1])]
        if kind == "regions":
            names = {i + 1: names.get(i, f"channel {i}") for i in range(len(masks))}
        # The smaller regions go on top, since they often lie within the larger.
        masks.sort(key=np.count_nonzero, reverse=True)
    labels = [Label(i, names.get(i)) for i in np.unique(masks).tolist() if i]
    if overlay.outline:
        masks = [pixels.outlines(mask, height) for mask in masks]
    merged = masks[0]
    for mask in masks[1:]:
        merged = np.where(mask != 0, mask, merged)
    return pixels.mask(merged), [*labels, *keys]


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
