"""A page of samples as thumbnails, each with some of its other values."""

from dataclasses import replace

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url
from tensorkeep_dashboard.components.display import guarded, note, show
from tensorkeep_dashboard.components.markup import Html, facts, link, muted, tag
from tensorkeep_dashboard.components.pictures import Field, Look, Marks, Overlay, Picture
from tensorkeep_dashboard.views.samples.previews import HEIGHT, preview
from tensorkeep_dashboard.views.samples.sample_set import SampleSet

_PAGE = 24
_VALUES = 4


def render(samples: SampleSet) -> None:
    shown, pager = url.page("page", samples.count, _PAGE)
    page = {index: samples.at(index) for index in range(samples.count)[shown]}
    # Each field as the first sample that has it holds it, since a sample may lack some.
    known: dict[str, Field] = {}
    for _, fields in page.values():
        known |= {name: field for name, field in fields.items() if name not in known}
    samples.note_left_out()
    stage, side = st.columns([3.4, 1], gap="medium")
    name, look, layers = "", Look(), []
    with side:
        if images := [field for field in known.values() if "image" in field.views]:
            name = _choose_image(images)
            with guarded():
                look = pictures.controls(known[name], known.values(), side_by_side=False)
                layers = pictures.layer_controls(known[name], look, known, fullest=False)
        values = _choose_values(known)
    cards, drawn = [], []
    for index, (sample, fields) in page.items():
        picture = _thumbnail(name, fields, look, layers) if name else None
        drawn += [picture] if picture else []
        about = {n: preview(fields[n]) if n in fields else muted("none") for n in values}
        address = url.here(view="sample", sample=index, name=None, page=None)
        parts = picture and picture.html, tag("strong", sample.name), facts(about)
        cards.append(link(address, *parts, style="card"))
    with stage:
        legend = pictures.legend(key for picture in drawn for key in picture.keys)
        show(tag("div.cards.gallery", *cards, style="--card:9.5rem"), legend)
        if pager:
            _pages(pager, shown.start // _PAGE + 1, (samples.count - 1) // _PAGE + 1)


def _choose_image(images: list[Field]) -> str:
    stale = ("overlay", *pictures.FIELD_SETTINGS, *pictures.OVERLAY_SETTINGS)
    names = [field.name for field in images]
    return url.select("Field", "field", names, default=pictures.main_field(images).name, drop=stale)


def _choose_values(fields: dict[str, Field]) -> list[str]:
    names = [name for name, field in fields.items() if field.views[:1] != ("image",)]
    if not names:
        return []
    chosen = [name for name in names if fields[name].views == ("text",)][:_VALUES]
    if (given := url.values("values")) is not None:
        chosen = [name for name in dict.fromkeys(given) if name in names]
    st.multiselect("Values", names, placeholder="None", **url.bind("values", chosen))
    if hidden := [name for name in names if name not in chosen]:
        more = f" and {len(hidden) - 8:,} more" if hidden[8:] else ""
        note(f"Not shown: {', '.join(hidden[:8])}{more}.")
    return chosen


def _thumbnail(
    name: str, fields: dict[str, Field], look: Look, layers: list[Overlay | Marks]
) -> Picture:
    """Draw one sample's image under its own fields of the same names as `layers`."""
    if name not in fields or "image" not in fields[name].views:
        problem = fields[name].node.problem if name in fields else None
        return Picture(muted(problem or f"No {name}"), ())
    own: list[Overlay | Marks] = []
    lacking = []
    for layer in layers:
        needed = (layer.field if isinstance(layer, Overlay) else layer.points).name
        if needed not in fields:
            lacking.append(tag("div.note", f"No {needed}"))
        elif isinstance(layer, Overlay):
            own.append(replace(layer, field=fields[needed]))
        else:
            lines = layer.lines and fields.get(layer.lines.name)
            own.append(replace(layer, points=fields[needed], lines=lines))
    try:
        picture = pictures.draw(fields[name], look, *own, height=HEIGHT, thumbnail=True)
    except tk.TensorkeepError as error:
        return Picture(muted(error), ())
    return replace(picture, html=tag("div", picture.html, *lacking))


def _pages(pager: Html, current: int, last: int) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        note(pager)
        with st.container(width="content"):
            note("Page")
        box = url.bind("page", current)
        st.number_input("Page", 1, last, label_visibility="collapsed", width=130, **box)
