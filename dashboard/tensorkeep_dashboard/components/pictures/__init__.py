"""Fields of HDF5 samples as pictures: images and scans, with masks and heat maps over them.

The fields of a sample, which can be read while their file is open:

    fields = pictures.sample_fields(file, file.sample(index))
    image = pictures.main_field(fields.values())   # Drawable if `"image" in image.views`.

The controls for channel and slice, once on a page. They keep their choices in the URL, and the
look that they return suits any number of pictures:

    look = pictures.controls(image, fields.values())
    look = pictures.Look.of(image, fields.values())   # The same defaults, with no controls.
    look = look.at_fullest(image, fields["truth"])   # The slice where a mask marks the most.

A picture, with any layers over it. Their fields may be of other files, have their channels
elsewhere, and be smaller or larger. `overlay_controls` lets the user choose an overlay's kind,
scale and opacity, and `dataclasses.replace(overlay, field=other)` draws another field alike:

    truth = pictures.Overlay(fields["truth"], "mask", names={-1: "not scored", 1: "gland"})
    guess = pictures.Overlay(earlier["prediction"])   # Mask or heat map, by its values.
    drawn = [pictures.draw(image, look, each, height=320) for each in (truth, guess)]
    small = pictures.draw(image, look, truth, height=120, thumbnail=True)
    alone = pictures.draw(mask, look.following(image, mask) or pictures.Look(), height=320)

One legend for all of them. It also names each layer that was resampled or did not fit:

    show(*(each.html for each in drawn), pictures.legend(k for each in drawn for k in each.keys))
"""

from tensorkeep_dashboard.components.pictures.drawing import Picture, draw
from tensorkeep_dashboard.components.pictures.fields import Field, main_field, sample_fields
from tensorkeep_dashboard.components.pictures.legends import legend
from tensorkeep_dashboard.components.pictures.look import Look, Marks, Overlay
from tensorkeep_dashboard.components.pictures.widgets import (
    FIELD_SETTINGS,
    OVERLAY_SETTINGS,
    controls,
    cut_parameters,
    layer_controls,
    overlay_controls,
    position,
)

__all__ = [
    "FIELD_SETTINGS",
    "OVERLAY_SETTINGS",
    "Field",
    "Look",
    "Marks",
    "Overlay",
    "Picture",
    "controls",
    "cut_parameters",
    "draw",
    "layer_controls",
    "legend",
    "main_field",
    "overlay_controls",
    "position",
    "sample_fields",
]
