"""Turns values into pixels. NaN stands for no data, and comes out transparent."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

COLOUR_MAPS = ("gray", "viridis", "magma", "turbo", "coolwarm")
MAX_POINTS = 20_000

Values = NDArray[np.float64]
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


def cover(values: Values) -> Rgba:
    """A mask with a colour for each label and none for 0, or a heat map that fades with value."""
    known = np.nan_to_num(values)
    if (known == np.round(known)).all():
        rgba: Rgba = _palette("turbo")[
            (230 + (np.abs(known) % 2**20 - 1) * 79).astype(int) % 216 + 20
        ]
        rgba[known == 0] = 0
        return rgba
    levels = _levels(values, float(np.nanmin(values)), float(np.nanmax(values)))
    rgba = _palette("autumn")[levels]
    rgba[..., 3] = np.minimum(levels.astype(int) * 2, 255)
    return rgba


def ramp(colour_map: str) -> Rgba:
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
