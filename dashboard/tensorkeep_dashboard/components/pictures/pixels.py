"""Turns values into pixels. NaN stands for no data, and comes out transparent."""

import base64
import colorsys
import io

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image, ImageColor

COLOUR_MAPS = ("gray", "viridis", "magma", "turbo", "coolwarm")
MAX_POINTS = 20_000
_FIRST_LABELS = (
    *("#ff453a", "#30d158", "#3d8bff", "#ffd60a", "#d65cff"),
    *("#22e0e0", "#ff9416", "#ff8ac2", "#b5f03c", "#a9744f"),
)

Values = NDArray[np.float64]
Labels = NDArray[np.int64]
Rgba = NDArray[np.uint8]


def value_range(values: Values, dtype: str) -> tuple[float, float]:
    """The default contrast window. Colour keeps its usual range, so that a dim photo stays dim."""
    values = values[..., :3]
    if np.isnan(values).all():
        return 0.0, 1.0
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if values.shape[-1] == 3 or low == high:
        if dtype == "uint8" and high > 1:
            return 0.0, 255.0
        if low >= 0 and high <= 1:
            return 0.0, 1.0
    return low, high


def colour(
    values: Values, window: tuple[float, float], *, colour_map: str = "gray", bgr: bool = False
) -> Rgba:
    """Rows × columns × 1, 3 or 4 values as RGBA."""
    levels = _levels(values[..., :3], *window)
    if values.shape[-1] == 1:
        rgba = _palette(colour_map)[levels[..., 0]]
    else:
        opaque = np.full(levels.shape[:2], 255, np.uint8)
        rgba = np.dstack([levels[..., ::-1] if bgr else levels, opaque])
    if values.shape[-1] == 4:
        top = np.nan_to_num(values[..., 3]).max()
        rgba[..., 3] = _levels(values[..., 3], 0, 1 if top <= 1 else max(top, 255))
    rgba[np.isnan(values).any(axis=-1)] = 0
    return rgba


def heat(values: Values, scale: tuple[float, float]) -> Rgba:
    """Rows × columns of values in colours that fade out towards the low end of the scale."""
    levels = _levels(values, *scale)
    rgba: Rgba = _palette("autumn")[levels]
    rgba[..., 3] = np.minimum(levels.astype(int) * 2, 255)
    return rgba


def label_colour(label: int) -> tuple[int, int, int]:
    """The same in every picture. Negative labels, which mark what is not scored, are gray."""
    if label < 0:
        return (150, 156, 170) if label == -1 else (205 + label % 40,) * 3
    if 0 < label <= len(_FIRST_LABELS):
        return ImageColor.getrgb(_FIRST_LABELS[label - 1])[:3]
    # Steps of the golden angle keep the hues of neighbouring labels far apart.
    red, green, blue = colorsys.hsv_to_rgb(label % 2**20 * 0.381966 % 1, 0.9 - label % 3 / 5, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def mask(labels: Labels) -> Rgba:
    """Rows × columns of labels, each in its colour and 0 in none."""
    found, places = np.unique(labels, return_inverse=True)
    colours = [(*label_colour(label), 255) if label else (0, 0, 0, 0) for label in found.tolist()]
    return np.array(colours, np.uint8)[places.reshape(labels.shape)]


def outlines(labels: Labels, height: int) -> Labels:
    """Only the borders of the regions, enlarged so that they are thin at `height` pixels."""
    times = max(1, height * 2 // 3 // max(labels.shape))
    large = labels.repeat(times, 0).repeat(times, 1)
    around = np.pad(large, 1, mode="edge")
    sides = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    return np.where(np.any([side != large for side in sides], axis=0), large, 0)


def ramp(colour_map: str) -> Rgba:
    """The colours of a scale, from low to high. `heat` stands for those of a heat map."""
    if colour_map == "heat":
        return heat(np.arange(256.0)[None], (0, 255))
    return _palette(colour_map)[None]


def png(rgba: Rgba) -> str:
    file = io.BytesIO()
    Image.fromarray(rgba).save(file, "png", compress_level=1)
    return _data_uri("image/png", file.getvalue())


def marks(
    points: Values, adjacency: Values | None, rows: range, columns: range, *, bold: bool
) -> str:
    """An SVG of points, given as (row, column), and of lines between the adjacent ones."""
    known = ~np.isnan(points).any(axis=1)
    # A point lies in the centre of its pixel, which is half a unit in for SVG.
    spots = [f"{column + 0.5:g} {row + 0.5:g}" for row, column in points.tolist()]
    lines = ""
    if adjacency is not None:
        linked = (np.nan_to_num(adjacency) != 0) & known & np.expand_dims(known, 1)
        pairs = np.argwhere(np.triu(linked | linked.T, 1))[:MAX_POINTS]
        lines = "".join(f"M{spots[a]}L{spots[b]}" for a, b in pairs)
    dots = "".join(f"M{spots[i]}h0" for i in np.flatnonzero(known))
    width, height = columns.stop - columns.start, rows.stop - rows.start
    unit = max(width, height) / (120 if bold else 280)
    strokes = ((lines, "#2de2c5", 1.2), (dots, "#101420", 6.5), (dots, "#5ef2ff", 4.5))
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" preserveAspectRatio="none" stroke-linecap="round"'
        f' fill="none" viewBox="{columns.start} {rows.start} {width} {height}">'
        + "".join(
            f'<path d="{d}" stroke="{c}" stroke-width="{w * unit:g}"/>' for d, c, w in strokes
        )
        + "</svg>"
    )
    return _data_uri("image/svg+xml", svg.encode())


def _levels(values: Values, low: float, high: float) -> NDArray[np.uint8]:
    if low == high:
        return np.where(values > low, 255, np.where(values == low, 128, 0)).astype(np.uint8)
    # Halved, so that the widest range of floats does not overflow.
    unit = (values / 2 - low / 2) / (high / 2 - low / 2)
    return _bytes(np.nan_to_num(unit).clip(0, 1))


def _palette(name: str) -> Rgba:
    return _bytes(colormaps[name](np.arange(256)))


def _bytes(fractions: Values) -> NDArray[np.uint8]:
    return np.asarray(np.rint(fractions * 255), np.uint8)


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
