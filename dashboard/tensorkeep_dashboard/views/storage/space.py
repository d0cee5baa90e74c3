"""Space by project and by run."""

import tensorkeep as tk
from tensorkeep_dashboard.components import records, url
from tensorkeep_dashboard.components.display import note, section, table
from tensorkeep_dashboard.components.markup import bar, link, tag

_PAGE = 25


def saving(usage: tk.Usage) -> str:
    return f"{max(0, 1 - usage.stored / usage.logical):.0%}" if usage.logical else "–"


def render(usages: list[tk.Usage]) -> None:
    projects = [usage for usage in usages if usage.project and not usage.run]
    _table("Project", projects)
    _table("Run", [usage for usage in usages if usage.run])
    note(
        "As files: one file for each checkpoint. Stored: each shared tensor counted once, after"
        " compaction. Unique: what nothing else needs. Attached samples are included."
    )


def _table(kind: str, usages: list[tk.Usage]) -> None:
    usages = sorted(usages, key=lambda usage: -usage.stored)
    largest = max((usage.stored for usage in usages), default=0) or 1
    shown, pager = url.page(f"{kind.lower()}s", len(usages), _PAGE)
    section(f"By {kind.lower()}", pager)
    rows = (
        [
            records.run_link(usage.project or "", usage.run)
            if usage.run
            else link(url.to("", project=usage.project), tag("strong", usage.project)),
            bar(usage.stored / largest),
            tk.format_size(usage.stored),
            tk.format_size(usage.logical),
            saving(usage),
            tk.format_size(usage.unique),
            tk.format_size(usage.trash),
            f"{usage.checkpoints:,}",
            link(
                url.to("storage", tab="policy", target=f"{usage.project}/{usage.run or ''}"),
                "Policy",
            ),
        ]
        for usage in usages[shown]
    )
    header = [kind, "", "Stored", "As files", "Saved", "Unique", "In trash", "Checkpoints", ""]
    table(header, rows, right=range(2, 9))
