"""One sample: a card for each of its fields, and the chosen one in full."""

from collections.abc import Mapping

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show
from tensorkeep_dashboard.components.markup import Html, concat, facts, link, tag
from tensorkeep_dashboard.components.pictures import Field, Look
from tensorkeep_dashboard.views.samples import viewer
from tensorkeep_dashboard.views.samples.previews import preview
from tensorkeep_dashboard.views.samples.sample_set import SampleSet

_CARDS = 24
_STALE = ("as", "overlay", *pictures.FIELD_SETTINGS, *pictures.OVERLAY_SETTINGS)


def render(samples: SampleSet) -> None:
    wanted = url.get("name").strip()
    named = _index_of(samples, wanted) if wanted else None
    index = url.integer("sample", 0, samples.count - 1) if named is None else named
    sample, fields = samples.at(index)
    _heading(samples, sample, index)
    if wanted and named is None:
        callout(f"No sample in {samples.group} is named {wanted}.", "warn")
    samples.note_left_out()
    if not fields:
        callout("This sample holds no datasets.")
        return
    main = pictures.main_field(fields.values())
    chosen = fields[url.one_of("field", list(fields), main.name)]
    if url.get("field", chosen.name) != chosen.name:
        note(f"This sample has no field {url.get('field')}.")
    cards, stage = st.columns([1, 2.6], gap="medium")
    with stage:
        look = viewer.view(chosen, fields)
    with cards:
        shown, pager = url.page("fields", len(fields), _CARDS)
        ordered = sorted(fields.values(), key=lambda f: (f is not main, f.views[:1] != ("image",)))
        drawn = (_card(field, fields, chosen, look) for field in ordered[shown])
        show(tag("div.cards", *drawn, style="--card:9rem"))
        note(pager)


def _heading(samples: SampleSet, sample: tk.Sample, index: int) -> None:
    path = _path_of(sample)
    about = {"samples in all": f"{samples.count:,}"}
    about |= {name: words.clipped(value, 120) for name, value in sample.attributes.items()}
    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        if path is None:
            section(f"Sample {index}", facts(about))
        else:
            in_tree = url.to("samples", file=url.get("file"), view="tree", path=path)
            section(concat(link(in_tree, sample.name, title="Show it in the tree")), facts(about))
            st.text_input(
                "Sample's name",
                placeholder="Go to a name",
                label_visibility="collapsed",
                width=170,
                **url.bind("name", url.get("name")),
            )
        with st.container(width=480):
            pictures.position(
                "Sample",
                "sample",
                samples.count,
                value=index,
                drop=["name"],
                labelled=False,
                steppers=True,
            )


def _path_of(sample: tk.Sample) -> str | None:
    """The sample's own group or dataset; None among parallel arrays."""
    for name, (node, place) in sample.fields.items():
        if not place:
            return node.path.removesuffix(f"/{name}")
    return None


def _index_of(samples: SampleSet, name: str) -> int | None:
    first = _path_of(samples.at(0)[0])
    found = first and samples.file.locate(f"{first.rpartition('/')[0]}/{name}")
    return found[1] if found else None


def _card(field: Field, fields: Mapping[str, Field], chosen: Field, look: Look | None) -> Html:
    """A link to a field. If it fits the chosen one, both are cut in the same place."""
    changes: dict[str, object] = {"field": field.name}
    own = look
    if field is not chosen:
        changes |= dict.fromkeys(_STALE)
        own = look and look.following(chosen, field)
        changes |= pictures.cut_parameters(field, own) if own else {}
    if own is None and field.views[:1] == ("image",):
        own = Look.of(field, fields.values())
    content = preview(field, own)
    return link(
        url.here(**changes),
        tag("strong", field.name),
        tag("div.note", words.clipped(f"{words.shape(field.shape)} {field.node.dtype or ''}", 40)),
        tag("div.value", content) if field.views == ("text",) and field.node.numeric else content,
        style="card",
        aria_current="true" if field is chosen else None,
    )
