"""Draws a sample's input, label and prediction in the same way at every step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url
from tensorkeep_dashboard.components.markup import Html, concat, muted
from tensorkeep_dashboard.views.predictions import values
from tensorkeep_dashboard.views.predictions.moments import Moment, glimpse
from tensorkeep_dashboard.views.predictions.roles import Roles

_HEIGHT, _THUMBNAIL = 380, 130
_FEW_VALUES = 32
_COVERING = ("mask", "seg", "heat", "prob", "logit", "atten", "salien")


@dataclass(frozen=True)
class Panel:
    """A sample at a step, with what its run says of its fields."""

    moment: Moment
    roles: Roles
    classes: Sequence[str] = ()

    def field(self, role: str) -> pictures.Field | None:
        return self.moment.fields.get(getattr(self.roles, role))

    def picture(self, role: str) -> pictures.Field | None:
        found = self.field(role)
        return found if found and found.views[:1] == ("image",) else None


@dataclass
class Painter:
    """Without an `overlay`, labels and predictions are pictures of their own.

    Attributes:
        base: The picture that `look` was chosen for.
        keys: Collects what the colours of the overlays mean.
    """

    base: pictures.Field | None = None
    look: pictures.Look = field(default_factory=pictures.Look)
    overlay: pictures.Overlay | None = None
    keys: list[Any] = field(default_factory=list)

    def draw(self, panel: Panel, role: str, *, brief: bool = False) -> Html:
        array = panel.field(role)
        if array is None:
            return muted(panel.moment.problem or "Not logged at this step.")
        if not array.views:
            return muted(array.node.problem or "It is empty.")
        try:
            if panel.picture(role):
                return self._picture(panel, role, array, brief)
            return _value(panel, role, array, brief)
        except tk.TensorkeepError as error:
            return muted(error)

    def _picture(self, panel: Panel, role: str, array: pictures.Field, brief: bool) -> Html:
        image, height = panel.picture("input"), _THUMBNAIL if brief else _HEIGHT
        if self.overlay and image and (role == "input" or self.look.fits(image, array)):
            layer = replace(self.overlay, field=array, names=dict(enumerate(panel.classes)))
            if role == "label" and layer.kind == "heat" and _has_few_values(array):
                layer = pictures.Overlay(array, names=layer.names)
            elif role == "label" and layer.kind != "heat":
                layer = replace(layer, kind=None)
            layers = [] if role == "input" else [layer]
            drawn = pictures.draw(image, self.look, *layers, height=height, thumbnail=brief)
            self.keys += () if brief else drawn.keys
            return drawn.html
        drawn = pictures.draw(array, self._look_of(array), height=height, thumbnail=brief)
        return drawn.html if brief else concat(drawn.html, pictures.legend(drawn.keys))

    def _look_of(self, array: pictures.Field) -> pictures.Look:
        if self.base is None:
            return pictures.Look.of(array)
        alike = array.shape == self.base.shape and not _has_few_values(array)
        if alike or array.name == self.base.name:
            return self.look
        return self.look.following(self.base, array) or pictures.Look.of(array)


def controls(panels: Sequence[Panel]) -> Painter:
    """Draw the controls for the pictures. Each field is taken from the first panel that has it."""
    image, label, prediction = (
        next(filter(None, (panel.picture(role) for panel in panels)), None)
        for role in Roles._fields
    )
    others = [each for each in (prediction, label) if each]
    if (base := image or next(iter(others), None)) is None:
        return Painter()
    look = pictures.controls(base, others)
    if not (image and others and look.fits(image, others[0])):
        return Painter(base, look)
    places: Mapping[str, str] = {"over": "Over the input", "alone": "Alone"}
    if not _covers(image, label, prediction):
        places = dict(reversed([*places.items()]))
    if url.switch("Prediction and label", "drawn", places) == "alone":
        return Painter(base, look)
    return Painter(base, look, pictures.overlay_controls(image, look, others[0]))


def _covers(
    image: pictures.Field, label: pictures.Field | None, prediction: pictures.Field | None
) -> bool:
    """Whether they describe the input, as masks do, or are images, as denoised ones are."""
    given = [each for each in (label, prediction) if each]
    if any(each.named(*_COVERING) for each in given) or _has_few_values(given[0]):
        return True
    return label is None and given[0].size <= image.size and given[0].shape != image.shape


def _has_few_values(array: pictures.Field) -> bool:
    values = np.unique(glimpse(array))
    return len(values) <= _FEW_VALUES and bool((values == np.round(values.astype(float))).all())


def _value(panel: Panel, role: str, array: pictures.Field, brief: bool) -> Html:
    if role == "input":
        return values.plain(array.read(), brief=brief)
    if role == "label":
        return values.plain(array.read(), panel.classes, brief=brief)
    label = panel.field("label")
    true = label.read() if label and label.views and not panel.picture("label") else None
    return values.judged(array.name, array.read(), true, panel.classes, brief=brief)
