"""A field in little room, read only as far as that needs."""

import numpy as np

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, words
from tensorkeep_dashboard.components.markup import Html, muted, tag
from tensorkeep_dashboard.views.samples import viewer

HEIGHT = 170


def preview(field: pictures.Field, look: pictures.Look | None = None) -> Html | str:
    if not field.views:
        return muted(field.node.problem or "No values")
    try:
        if field.views[0] == "image":
            return pictures.draw(field, look or pictures.Look(), height=HEIGHT, thumbnail=True).html
        if field.size == 1:
            value = field.only_value()
            floating = isinstance(value, np.floating)
            return words.number(value) if floating else words.clipped(viewer.text(field, value), 80)
        if field.views[0] == "line" and field.size <= 40:
            values = np.nan_to_num(field.numbers().ravel())
            values -= min(values.min(), 0)
            heights = values / (values.max() or 1)
            return tag("div.spark", *(tag("span", style=f"height:{h:.0%}") for h in heights))
        head = field.read(tuple(slice(5) for _ in field.shape[:2]))
        return tag("pre", words.clipped(np.array2string(head, precision=3, threshold=25), 300))
    except tk.TensorkeepError as error:
        return muted(error)
