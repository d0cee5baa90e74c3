"""Lays out a sample: its input, label and predictions, its other fields, and other steps."""

from collections.abc import Sequence

from tensorkeep_dashboard.components import pictures, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show, table
from tensorkeep_dashboard.components.markup import Html, link, muted, tag
from tensorkeep_dashboard.components.records import run_of
from tensorkeep_dashboard.views.predictions import values
from tensorkeep_dashboard.views.predictions.moments import differ
from tensorkeep_dashboard.views.predictions.painter import Painter, Panel
from tensorkeep_dashboard.views.predictions.roles import Roles

_SPELLED_VALUES = 16
_OTHER_FIELDS = 30


def side_by_side(painter: Painter, panels: Sequence[Panel]) -> None:
    """The input and the label are shown once if the panels agree on them."""
    titles = _titles(panels)

    def card(panel: Panel, title: str, role: str) -> Html | None:
        if not (name := getattr(panel.roles, role)):
            return None
        taken = panel.moment.borrowed.get(name)
        text = title if role == "prediction" else role.capitalize()
        about = (None if name == text.lower() else name, taken and f"from {taken}")
        heading = tag("div", tag("strong", text), " ", muted(", ".join(filter(None, about))))
        return tag(f"div.card.{role}", heading, painter.draw(panel, role))

    rows = [
        [card(panel, title, role) for role in Roles._fields]
        for panel, title in zip(panels, titles, strict=True)
    ]
    if role := _differing(panels[0], panels[-1]):
        callout(f"This sample's {role} differs between the two, so each has its own row.", "warn")
    elif len(panels) > 1:
        shown = [
            next(
                (row for row, panel in zip(rows, panels, strict=True) if panel.field(role)), rows[0]
            )
            for role in ("input", "label")
        ]
        rows = [[shown[0][0], shown[1][1], *(row[2] for row in rows)]]
    show(*(tag("div.cards.panels", *row) for row in rows), pictures.legend(painter.keys))


def other_fields(panels: Sequence[Panel], index: int) -> None:
    fields = (name for panel in panels for name in panel.moment.fields if name not in panel.roles)
    if not (names := list(dict.fromkeys(fields))):
        return

    def cell(panel: Panel, name: str) -> object:
        array = panel.moment.fields.get(name)
        if array and array.views and array.size <= _SPELLED_VALUES:
            return values.as_text(array.read().squeeze(), 200)
        return link(in_samples(panel, index), words.shape(array.shape)) if array else muted("–")

    cut = f"The first {_OTHER_FIELDS} of {len(names):,}" if names[_OTHER_FIELDS:] else None
    section("Other fields", cut)
    rows = ([name, *(cell(panel, name) for panel in panels)] for name in names[:_OTHER_FIELDS])
    table(["Field", *_titles(panels)], rows, wrap=range(len(panels) + 1))


def strip(painter: Painter, panels: Sequence[Panel], current: Panel, total: int) -> None:
    """The prediction at some of the steps, each a link to its step."""
    if total < 2 or not current.roles.prediction:
        return
    if not panels:
        note("These attachments are too large to show several steps at a glance.")
        return
    section("Over training", f"{len(panels)} of {total:,} steps" if len(panels) < total else None)
    cards = (
        link(
            url.here(at=panel.moment.attachment.id, step=None),
            tag("strong", panel.moment.step),
            painter.draw(panel, "prediction", brief=True),
            tag("div.note", f"other {role}") if (role := _differing(current, panel)) else None,
            style="card",
            aria_current="true" if panel.moment.attachment == current.moment.attachment else None,
        )
        for panel in panels
    )
    show(tag("div.cards.strip", *cards))


def in_samples(panel: Panel, index: int) -> str:
    file = f"attached/{panel.moment.attachment.id}"
    return url.to("samples", file=file, view="sample", sample=index)


def _titles(panels: Sequence[Panel]) -> list[str]:
    attached = [panel.moment.attachment for panel in panels]
    if len(set(map(run_of, attached))) == 1:
        return [panel.moment.step.capitalize() for panel in panels]
    names = [each.run for each in attached]
    names = names if len(set(names)) == len(names) else list(map(run_of, attached))
    return [f"{name}, {panel.moment.step}" for name, panel in zip(names, panels, strict=True)]


def _differing(a: Panel, b: Panel) -> str | None:
    """Samples are matched by position, but a training may log another batch at each step."""
    return next((r for r in ("input", "label") if differ(a.field(r), b.field(r))), None)
