"""A file as samples: one at a time with all its fields, or a gallery of thumbnails."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show
from tensorkeep_dashboard.components.markup import Html, facts, link, muted, tag
from tensorkeep_dashboard.components.pictures import Field, Look, sample_fields
from tensorkeep_dashboard.views.samples import viewer

_GALLERY = 24
_CARDS = 24
# These URL parameters describe one field, so a link to another field clears them.
_FIELD_SETTINGS = dict.fromkeys(["as", "low", "high", "channels", "across", "colours"])


def one(file: tk.Inspector, group: str, count: int) -> None:
    index = url.integer("sample", 0, count - 1)
    sample = file.sample(index, group)
    fields = sample_fields(file, sample)
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        attributes = {name: words.clipped(v, 120) for name, v in sample.attributes.items()}
        name = f"Sample {index}" if sample.name == str(index) else sample.name
        section(name, facts({"samples in all": f"{count:,}"} | attributes))
        url.slider("Position", "sample", count, width=420, label_visibility="collapsed")
        typed = url.bind("sample", index, twin=True)
        st.number_input("Sample", 0, count - 1, width=150, label_visibility="collapsed", **typed)
    if not fields:
        callout("This sample holds no datasets.")
        return
    chosen = fields[url.one_of("field", list(fields), pictures.main_field(fields.values()).name)]
    cards, stage = st.columns([1, 2.2], gap="medium")
    with stage:
        viewer.view(chosen, fields)
    with cards:
        shown, pager = url.page("fields", len(fields), _CARDS)
        ordered = sorted(fields.values(), key=lambda field: field.views[:1] != ("image",))
        show(
            tag("div.cards", *(_card(f, f is chosen) for f in ordered[shown]), style="--card:9rem")
        )
        note(pager)


def gallery(file: tk.Inspector, group: str, count: int) -> None:
    shown, pager = url.page("page", count, _GALLERY)
    indices = range(count)[shown]
    samples = [file.sample(index, group) for index in indices]
    first = sample_fields(file, samples[0])
    images = [name for name, field in first.items() if "image" in field.views]
    stage, side = st.columns([3.6, 1], gap="medium")
    name, look = "", Look()
    if images:
        with side:
            default = pictures.main_field(first[name] for name in images).name
            name = url.select("Field", "field", images, default=default)
            look = pictures.controls(first[name], first.values())
    cards = []
    for index, sample in zip(indices, samples, strict=True):
        fields = sample_fields(file, sample)
        scalars = islice((f for f in fields.values() if f.views == ("text",)), 4)
        cards.append(
            link(
                url.here(view="sample", sample=index, page=None),
                _preview(fields[name], fields, look) if name in fields else None,
                tag("strong", sample.name),
                facts({field.name: _preview(field, fields, look) for field in scalars}),
                style="card",
            )
        )
    with stage:
        show(tag("div.cards", *cards, style="--card:9.5rem"))
        note(pager)


def _card(field: Field, current: bool) -> Html:
    preview = _preview(field, {}, None)
    return link(
        url.here(field=field.name, **_FIELD_SETTINGS),
        tag("strong", field.name),
        tag("div.note", words.clipped(f"{words.shape(field.shape)} {field.node.dtype or ''}", 40)),
        tag("div.value", preview) if field.views == ("text",) and field.node.numeric else preview,
        style="card",
        aria_current="true" if current else None,
    )


def _preview(field: Field, fields: Mapping[str, Field], look: Look | None) -> Html | str:
    """A preview that reads little. Given a `look`, it is an image if the field can be one."""
    if not field.views:
        return muted(field.node.problem or "No values")
    try:
        if field.views[0] == "image" or (look and "image" in field.views):
            return pictures.draw(field, look or Look(), height=170, thumbnail=True).html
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
