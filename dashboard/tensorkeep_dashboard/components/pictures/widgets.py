"""The controls that say how pictures look. Each may be drawn once on a page."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import note
from tensorkeep_dashboard.components.markup import link
from tensorkeep_dashboard.components.pictures import pixels
from tensorkeep_dashboard.components.pictures.drawing import MAX_SIDE_BY_SIDE, heat_scale
from tensorkeep_dashboard.components.pictures.fields import MASK_WORDS, Field
from tensorkeep_dashboard.components.pictures.look import Channel, Look, Marks, Overlay, readings_of
from tensorkeep_dashboard.components.pictures.plane import WINDOW, Plane
from tensorkeep_dashboard.components.pictures.survey import Kind, survey

OVERLAY_SETTINGS = ("kind", "layer", "floor", "ceiling")
FIELD_SETTINGS = ("channels", "channel", "colours", "low", "high", "across")
"""The URL parameters that describe one image, so that a link to another should clear them."""


def position(
    label: str,
    name: str,
    count: int,
    default: int = 0,
    *,
    value: int | None = None,
    drop: Sequence[str] = (),
    labelled: bool = True,
    steppers: bool = False,
) -> int:
    """Draw a slider from 0 to `count` - 1 with a box to type in, and return the position.

    A `value` overrides the URL's, and a change removes the parameters in `drop`. With
    `steppers` the box is wide enough for Streamlit to give it buttons.
    """
    if count < 2:
        return 0
    if value is None:
        value = url.integer(name, 0, count - 1, default)
    with st.container(
        horizontal=True, vertical_alignment="bottom" if labelled else "center", wrap=False
    ):
        shown: Any = "visible" if labelled else "collapsed"
        slider = url.bind(name, value, drop=drop)
        st.slider(label, 0, count - 1, value, label_visibility=shown, **slider)
        typed = url.bind(name, value, drop=drop, twin=True)
        width = (120 if steppers else 48) + 9 * len(str(count))
        st.number_input(
            f"{label}, typed", 0, count - 1, width=width, label_visibility="collapsed", **typed
        )
    return value


def controls(
    image: Field,
    beside: Iterable[Field] = (),
    *,
    side_by_side: bool = True,
    sliders: DeltaGenerator | None = None,
) -> Look:
    """Draw the controls for the channel, the slice and the colours.

    `sliders` is another place for those that move through the image, such as right under it.
    """
    choices = {axes.channels: str(axes) for axes in readings_of(image, beside)}
    look = Look(url.one_of("channels", list(choices)))
    look = _cut(image, look, sliders)
    if look.colour_map_of(image) != "labels" or url.get("colours") in pixels.COLOUR_MAPS:
        look = replace(look, channel=_channel(image, look, side_by_side))
    if len(choices) > 1:
        label = f"Read {words.shape(image.shape)} as"
        url.select(label, "channels", list(choices), text=choices.__getitem__)
    return _colours(image, look)


def overlay_controls(image: Field, look: Look, array: Field, *, fullest: bool = True) -> Overlay:
    """Draw the controls that say how `array`, which must fit the image, is laid over it."""
    axes = look.fits(image, array)
    if axes is None:
        return Overlay(array)
    plane = look.plane(image).through(axes)
    kinds: dict[str, Kind] = {"mask": "mask", "regions": "regions", "heat": "heat"}
    names = {"mask": "Mask", "heat": "Heat map"}
    if axes.channel_count > 1:
        names = {"mask": "Classes", "regions": "Regions", "heat": "Heat map"}
    overlay = Overlay(array, kinds[_switch("Drawn as", "kind", names, survey(array, plane).kind)])
    if overlay.kind == "heat":
        channel = position("Its channel", "layer", axes.channel_count)
        overlay = replace(overlay, channel=channel)
        low, high = _range("Scale", "floor", "ceiling")
        low, high = heat_scale(replace(overlay, low=low, high=high), plane)
        overlay = replace(overlay, low=low, high=high, opacity=0.7)
    else:
        if fullest and plane.across is not None:
            there = look.at_fullest(image, array).positions[plane.across]
            address = url.here(**{_parameter(plane.across): there})
            note(link(address, f"Go to its fullest slice, {there:,}"))
        if url.toggle("Outlines only", "outline"):
            return replace(overlay, outline=True)
    return replace(overlay, opacity=url.fraction("Opacity", "opacity", overlay.opacity))


def layer_controls(
    image: Field, look: Look, fields: Mapping[str, Field], *, fullest: bool = True
) -> list[Overlay | Marks]:
    """Draw the controls that choose among `fields` what to lay over the image."""
    others = {name: other for name, other in fields.items() if other.node.path != image.node.path}
    layers: list[Overlay | Marks] = []
    fitting = {name: axes for name, other in others.items() if (axes := look.fits(image, other))}
    grid = look.plane(image).axes.grid
    exact = [name for name, axes in fitting.items() if axes.grid == grid]
    # A mask of the valid pixels covers nearly all of them, and would only tint the image.
    masks = [n for n in exact if others[n].named(*MASK_WORDS) and not others[n].named("valid")]
    masks.sort(key=lambda name: others[name].named("pred"))
    default = [
        name
        for name in masks[:1]
        if not image.named(*MASK_WORDS, "pred")
        and survey(others[name], look.plane(image).through(fitting[name])).kind != "heat"
    ]
    if name := _choose("Mask or heat map", "overlay", [*fitting], default, OVERLAY_SETTINGS):
        layers.append(overlay_controls(image, look, others[name], fullest=fullest))
    candidates = [name for name, other in others.items() if other.are_points]
    if name := _choose("Points", "points", candidates, candidates):
        order = url.switch("Points are", "coordinates", {"rc": "Row, column", "xy": "x, y"})
        matrices = [each for each, other in others.items() if other.connects(others[name])]
        likely = [each for each in matrices if _is_adjacency(others[each], each in exact)]
        lines = others.get(_choose("Lines", "lines", matrices, likely))
        layers.append(Marks(others[name], lines, xy=order == "xy"))
    return layers


def cut_parameters(image: Field, look: Look) -> dict[str, int]:
    """The URL parameters that make `controls` cut a volume as `look` does."""
    plane = look.plane(image)
    if plane.across is None:
        return {}
    return {"along": plane.across + 3, _parameter(plane.across): plane.position(plane.across)}


def _cut(image: Field, look: Look, sliders: DeltaGenerator | None) -> Look:
    """Draw the controls that say where the image is cut.

    `across` and `axis0`, `axis1`, … count the array's own axes. They are read as defaults, but
    written only for axes that no other field shares.
    """
    plane = look.plane(image)
    spatial, grid, letters = plane.axes.spatial, plane.axes.grid, plane.axes.letters
    if plane.across is not None:
        own = {str(spatial[axis]): axis for axis in (-3, -2, -1)}
        default = own.get(url.get("across"), plane.across)
        names = {str(axis + 3): f"{letters[axis]} ({grid[axis]:,})" for axis in own.values()}
        plane = replace(plane, along=int(_switch("Slice along", "along", names, default + 3)) - 3)
    positions = {}
    for axis, label, name in _cuts(plane):
        start = url.integer(f"axis{spatial[axis]}", 0, grid[axis] - 1, plane.position(axis))
        with sliders or nullcontext():
            chosen = position(label, name, grid[axis], start, steppers=bool(sliders))
        # Until the user chooses, each volume of a gallery is cut in its own middle.
        if url.get(name) or chosen != plane.position(axis):
            positions[axis] = chosen
    if plane.windowed:
        note(f"Too large to read whole, so a window of up to {WINDOW}×{WINDOW} pixels is shown.")
    return replace(look, along=plane.along, positions=positions)


def _cuts(plane: Plane) -> Iterable[tuple[int, str, str]]:
    """Each axis that needs a position, with the label and the URL parameter of its control."""
    spatial = plane.axes.spatial
    if plane.across is not None:
        yield plane.across, "Slice", _parameter(plane.across)
    for axis in range(-len(spatial), -3):
        yield axis, f"Position on axis {spatial[axis]}", f"axis{spatial[axis]}"
    if plane.windowed:
        yield from zip(plane.shown, ("First row", "First column"), ("row", "column"), strict=True)


def _parameter(across: int) -> str:
    return f"slice{across + 3}"


def _channel(image: Field, look: Look, side_by_side: bool) -> Channel:
    count = look.plane(image).axes.channel_count
    if count == 1 or count > MAX_SIDE_BY_SIDE:
        return position("Channel", "channel", count)
    names = {str(channel): str(channel) for channel in range(count)}
    names |= {"each": "Each"} if side_by_side else {}
    names |= {"colour": "RGBA"[:count]} if count in (3, 4) else {}
    chosen = _switch("Channel", "channel", names, look.channel_of(image))
    return "colour" if chosen == "colour" else "each" if chosen == "each" else int(chosen)


def _colours(image: Field, look: Look) -> Look:
    if look.channel == "colour":
        order = url.switch("Order", "order", {"rgb": "RGB", "bgr": "BGR"})
        look = replace(look, bgr=order == "bgr")
    if look.channel != "colour" or look.colour_map_of(image) == "labels":
        maps = [*pixels.COLOUR_MAPS, "labels"]
        chosen = url.select("Colour map", "colours", maps, default=look.colour_map_of(image))
        look = replace(look, colour_map=chosen)
    if look.colour_map == "labels":
        return look
    low, high = _range("Contrast", "low", "high")
    return replace(look, low=low, high=high)


def _range(label: str, *names: str) -> tuple[float | None, float | None]:
    with st.container(horizontal=True, wrap=False):
        for end, name in zip(("from", "to"), names, strict=True):
            shown = url.bind(name, url.number(name))
            st.number_input(f"{label} {end}", value=None, placeholder="auto", format="%g", **shown)
    return url.number(names[0]), url.number(names[1])


def _switch(label: str, name: str, options: Mapping[str, str], default: object) -> str:
    """As `url.switch`, but the default need not be the first button."""
    value = url.one_of(name, list(options), str(default))
    shown = url.bind(name, value)
    st.segmented_control(label, options, format_func=options.__getitem__, required=True, **shown)
    return value


def _choose(
    label: str, name: str, options: list[str], likely: list[str], drop: Sequence[str] = ()
) -> str:
    if not options:
        return ""
    default = likely[0] if likely else ""
    chosen = url.select(
        label, name, ["", *options], default=default, text=lambda n: n or "None", drop=drop
    )
    if url.get(name, chosen) != chosen:
        note(f"{url.get(name)} cannot be laid over this image.")
    return chosen


def _is_adjacency(field: Field, covers_image: bool) -> bool:
    """Whether a matrix of the right shape is meant as one, rather than being N×N by chance."""
    if field.named("adj", "connect"):
        return True
    if field.named("heat", *MASK_WORDS) or (covers_image and not field.named("line")):
        return False
    return bool(np.isin(field.numbers(), (0, 1)).all())
