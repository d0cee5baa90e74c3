"""Finds the file that an evaluation scored, among those that the dashboard may open."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, records, url
from tensorkeep_dashboard.components.display import callout
from tensorkeep_dashboard.components.markup import concat, link, tag
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.samples import sources

_TRIED = 20
_OFFERED = 5


@dataclass(frozen=True)
class ScoredFile:
    """A file that the Samples view knows as `key`, and where in it the scored input lies."""

    key: str
    source: sources.Source
    group: str
    input: str

    def address(self, index: int) -> str:
        return url.to("samples", file=self.key, view="sample", group=self.group, sample=index)

    def fields(self, file: tk.Inspector, index: int) -> dict[str, pictures.Field]:
        return pictures.sample_fields(file, file.sample(index, self.group))


def find(
    context: Context, checkpoint: tk.Checkpoint, evaluation: tk.Evaluation
) -> ScoredFile | None:
    """Draw a notice unless the file is known to be the right one."""
    details = evaluation.details
    untried = _candidates(context, checkpoint, evaluation)
    candidates = islice(untried, _TRIED)
    # An input such as /val/image names one split of the file.
    field = details["input"]
    place = posixpath.split(field) if field.startswith("/") else ("/", field)
    files = (ScoredFile(key, source, *place) for key, source in candidates)
    if not details.get("fingerprint"):
        return _unchecked([*islice(files, _OFFERED)], details["data"])
    others = []
    for each in files:
        with suppress(tk.TensorkeepError, OSError), each.source.open() as file:
            if tk.was_scored(file, evaluation):
                return each
        if each.source.name == PurePath(details["data"]).name:
            others.append(each.source.label)
    differ = f" Other samples are in {', '.join(others[:_OFFERED])}." if others else ""
    if next(untried, None):
        differ += f" Only the {_TRIED} likeliest files were looked into."
    callout(
        f"The file that was scored, then at {details['data']}, is not at hand.{differ} To see its"
        " samples, attach it to the run, or put it under a --data folder."
    )
    return None


def _unchecked(namesakes: list[ScoredFile], path: str) -> ScoredFile | None:
    """With no fingerprint, only the user can say whether a file of that name is the right one."""
    for each in namesakes:
        if each.key == url.get("unchecked"):
            warning = f"These are the same positions in {each.source.label}, and may not be the"
            hide = link(url.here(unchecked=None), "Hide them")
            callout(concat(warning, " samples that were scored. ", hide), "warn")
            return each
    offers = (
        tag("div", link(url.here(unchecked=each.key), f"Show {each.source.label}, unchecked"))
        for each in namesakes
    )
    notice = (
        f"This evaluation recorded only the path of its file, {path}, so no file can be"
        " recognised as that one. Score the checkpoint again to record its content."
    )
    callout(concat(notice, *offers))
    return None


def _candidates(
    context: Context, checkpoint: tk.Checkpoint, evaluation: tk.Evaluation
) -> Iterator[tuple[str, sources.Source]]:
    """Files of the same name or size, the likeliest first. Only those need be opened or fetched."""
    path = PurePath(evaluation.details["data"])
    size = (evaluation.details.get("fingerprint") or {}).get("size")
    available, ranked = sources.available(context), []
    for key, source in available.items():
        if source.allowed:
            with suppress(tk.TensorkeepError, OSError):
                file = source.path()
                same = file.stat().st_size == size, file.name == path.name
                if any(same):
                    ranked.append(((*same, file.resolve() == path), key))
    yield from ((key, available[key]) for _, key in sorted(ranked, reverse=True))

    def rank(each: tk.Attachment) -> tuple[bool, bool, bool, float]:
        own = records.run_of(each) == records.run_of(checkpoint)
        apart = abs(each.created - evaluation.time).total_seconds()
        return each.name == path.name, own, each.step == checkpoint.step, -apart

    # Fetching may take long, so an attachment of another size is not looked into.
    attached = context.registry.attachments(f"{checkpoint.project}/")[::-1]
    for each in sorted(attached, key=rank, reverse=True):
        key = f"attached/{each.id}"
        if key in available and (each.size == size if size else each.name == path.name):
            yield key, available[key]
