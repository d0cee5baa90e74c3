"""Where a checkpoint came from, and what came from it."""

from collections import defaultdict
from collections.abc import Sequence

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url, words
from tensorkeep_dashboard.components.display import section, show
from tensorkeep_dashboard.components.markup import Html, chip, concat, definitions, link, muted, tag

_PAGE = 8


def render(registry: tk.Registry, checkpoint: tk.Checkpoint) -> None:
    by_run = defaultdict(list)
    for child in registry.children(checkpoint):
        by_run[records.run_of(child)].append(child)
    if not (checkpoint.parents or by_run):
        return
    shown, pager = url.page("parents", len(checkpoint.parents), _PAGE)
    parents = _lines([*(parent(registry, ref) for ref in checkpoint.parents[shown]), pager])
    shown, pager = url.page("children", len(by_run), _PAGE)
    children = _lines([*map(_descendants, list(by_run.values())[shown]), pager])
    section("Lineage")
    show(definitions("lineage", {"Came from": parents or None, "Led to": children or None}))


def parent(registry: tk.Registry, ref: str) -> Html:
    """A link to a parent under its present name, or what has become of it."""
    try:
        found = registry.get(ref)
    except (tk.NotFoundError, tk.InvalidInputError) as error:  # Also one beyond the token's reach.
        return tag("span", ref.partition("@")[0], " ", chip("not available"), title=error)
    if found.trashed:  # Its run may be there too, and then it has no page.
        address = url.to("storage", tab="trash", q=records.run_of(found))
        return concat(link(address, found), " ", chip("in the trash", "bad"))
    return records.checkpoint_link(found, found)


def _descendants(saved: Sequence[tk.Checkpoint]) -> Html:
    """Each checkpoint of a run that was restored has the parent, so a run takes one line."""
    first, *later = saved
    more = muted(f" and {words.counted(len(later), 'later checkpoint')}") if later else None
    return concat(records.checkpoint_link(first, first), more)


def _lines(parts: Sequence[Html | None]) -> Html:
    return concat(*(tag("div", part) for part in parts if part))
