"""A segmentation's Dice by class, and its worst cases with truth and prediction over the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, records, url, words
from tensorkeep_dashboard.components.display import callout, note, section, show, table
from tensorkeep_dashboard.components.markup import Html, bar, concat, link, muted, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.checkpoint import scored_file

_PICTURED = 8


@dataclass(frozen=True)
class _Case:
    """`masks` has the truth, and the prediction if it was kept."""

    index: int
    dice: float
    image: pictures.Field
    masks: Mapping[str, pictures.Overlay]

    @property
    def look(self) -> pictures.Look:
        truth = self.masks["Truth"].field
        return pictures.Look.of(self.image, [truth]).at_fullest(self.image, truth)

    @property
    def address(self) -> str:
        return url.here(case=self.index, **pictures.cut_parameters(self.image, self.look))


def by_class(details: Mapping[str, Any]) -> None:
    _, *classes = zip(*(details[key] for key in ("labels", "samples", "dice", "iou")), strict=True)
    section("Dice by class", "Means over the samples whose mask has the class.")
    rows = (
        [name, f"{count:,}", f"{dice:.4f}", bar(dice), f"{iou:.4f}"]
        if count
        else [name, 0, "–", muted("in no mask"), "–"]
        for name, count, dice, iou in classes
    )
    table(["Class", "Samples", "Dice", "", "IoU"], rows, right=[1, 2, 4], wrap=[0], height=420)
    if empty := details["empty_samples"]:
        note(f"Left out: {words.counted(empty, 'sample')} with no true foreground.")
    if ignored := details["ignored_pixels"]:
        note(f"Left out: {words.counted(ignored, 'pixel')} of 255, -1 or -100.")


def worst_cases(context: Context, checkpoint: tk.Checkpoint, evaluation: tk.Evaluation) -> None:
    details = evaluation.details
    worst, names = details["worst_cases"], {-1: "not scored", **dict(enumerate(details["labels"]))}
    section("Worst cases", f"The lowest Dice, in {PurePath(details['data']).name}")
    attached = {a.id: a for a in context.registry.attachments(records.run_of(checkpoint))}
    pictured = 0
    if kept := attached.get(details.get("attachment", "")):
        with tk.Inspector(context.registry.attachment_path(kept)) as file:
            pictured = file.sample_count()
            fields = (pictures.sample_fields(file, file.sample(rank)) for rank in range(pictured))
            masks = {"Truth": "truth", "Prediction": "prediction"}
            pairs = zip(worst, fields, strict=False)
            _show([_case(entry, each, "image", masks, names) for entry, each in pairs])
    else:
        lost = "were removed" if details.get("attachment") else "could not be stored"
        callout(f"The predicted masks {lost}. Score the checkpoint again to see them.", "warn")
        known = details.get("fingerprint")
        if known and (found := scored_file.find(context, checkpoint, evaluation)):
            with found.source.open() as file:
                masks = {"Truth": known["fields"][1]}
                cases = [
                    _case(entry, found.fields(file, entry["index"]), found.input, masks, names)
                    for entry in worst[:_PICTURED]
                ]
                _show(cases)
                pictured = len(cases)
    if rest := worst[pictured:]:
        rows = ([f"{w['index']:,}", f"{w['dice']:.4f}", f"{w['iou']:.4f}"] for w in rest)
        table(["Next samples" if pictured else "Sample", "Dice", "IoU"], rows, height=260)


def _case(
    entry: Mapping[str, Any],
    fields: Mapping[str, pictures.Field],
    image: str,
    masks: Mapping[str, str],
    names: Mapping[int, str],
) -> _Case:
    overlays = {
        title: pictures.Overlay(fields[name], "mask", names=names) for title, name in masks.items()
    }
    return _Case(entry["index"], entry["dice"], fields[image], overlays)


def _show(cases: Sequence[_Case]) -> None:
    """A card for each, cut where its truth is fullest; or the chosen one, large."""
    for rank, case in enumerate(cases):
        if str(case.index) == url.get("case"):
            near = {"Worse": rank - 1, "Better": rank + 1}
            links = [link(url.here(case=None), "All cases")] + [
                link(cases[to].address, text) for text, to in near.items() if 0 <= to < len(cases)
            ]
            note(*(concat(each, "\u2003") for each in links))
            _enlarged(case)
            return
    cards, keys = [], list[Any]()
    for case in cases:
        drawn = {
            title: pictures.draw(case.image, case.look, mask, height=200, thumbnail=True)
            for title, mask in case.masks.items()
        }
        keys += [key for each in drawn.values() for key in each.keys]
        cards.append(link(case.address, _heading(case), _row(drawn), style="card"))
    show(tag("div.cards", *cards, style="--card:17rem"), pictures.legend(keys))


def _enlarged(case: _Case) -> None:
    main, side = st.container(border=True).columns([3.4, 1], gap="medium")
    with side:
        look = pictures.controls(case.image, [case.masks["Truth"].field])
        outline = url.toggle("Outlines only", "outline")
    drawn = {"Image": pictures.draw(case.image, look, height=420)}
    for title, mask in case.masks.items():
        drawn[title] = pictures.draw(case.image, look, replace(mask, outline=outline), height=420)
    with main:
        keys = (key for each in drawn.values() for key in each.keys)
        show(_heading(case), _row(drawn), pictures.legend(keys))


def _heading(case: _Case) -> Html:
    return tag("div", tag("strong", f"Sample {case.index:,} "), muted(f"Dice {case.dice:.4f}"))


def _row(drawn: Mapping[str, pictures.Picture]) -> Html:
    figures = (tag("figure", each.html, tag("figcaption.note", t)) for t, each in drawn.items())
    return tag("div.figures", *figures)
