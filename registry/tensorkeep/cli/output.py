"""What the commands share: the registry they act on, and how they print."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry
    from tensorkeep.records import Checkpoint

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Reference = Annotated[
    str,
    typer.Argument(metavar="REF", help="Such as run, run@1200, run@best or models:/name@alias."),
]
Cell = str | int | Text | None

# Names and values are the user's text, so nothing in them is read as markup.
console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def registry(context: typer.Context, **options: Any) -> "Registry":
    from tensorkeep.api.registry import Registry

    return Registry(context.obj, **options)


def printable(text: object) -> str:
    """With control characters spelled out, so that stored text cannot drive the terminal."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text)
    )


def say(text: object = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: object, style: str = "yellow") -> None:
    errors.print(printable(text), style=style, soft_wrap=True)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in dict.items(value)}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, datetime) else value


def print_json(value: Any) -> None:
    """Strict JSON: NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity"."""
    indent = 2 if console.is_terminal else None
    sys.stdout.write(json.dumps(_plain(value), indent=indent, default=str) + "\n")


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """A column whose title starts with `>` is aligned to the right."""
    titles = [title.removeprefix(">") for title in columns]
    cells = [
        [c if isinstance(c, Text) else Text(printable("" if c is None else c)) for c in row]
        for row in rows
    ]
    if console.is_terminal and len(cells) <= 200:
        grid = Table(box=None, pad_edge=False, header_style="bold")
        for column, title in zip(columns, titles, strict=True):
            right = column.startswith(">")
            grid.add_column(
                title, justify="right" if right else "left", no_wrap=right, overflow="fold"
            )
        for row in cells:
            grid.add_row(*row)
        console.print(grid)
        return
    # One line a row, for grep; and thousands of rows take rich seconds.
    lines = [titles, *([cell.plain for cell in row] for row in cells)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (
            " " * (width - cell_len(text)) + text
            if column.startswith(">")
            else text + " " * (width - cell_len(text))
            for column, width, text in zip(columns, widths, line, strict=True)
        )
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def size(count: float) -> str:
    from tensorkeep.retention.policy import format_size

    return format_size(count)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def numbers(metrics: Mapping[str, float], most: int | None = None) -> str:
    shown = [f"{name}={value:.4g}" for name, value in list(metrics.items())[:most]]
    return "  ".join(shown) + (
        f"  +{len(metrics) - len(shown)}" if len(shown) < len(metrics) else ""
    )


def stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def ago(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a bar that moves when what is yielded is called with (done, total)."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    ) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def checkpoints(listed: Iterable[tuple["Checkpoint", Sequence[str]]], metrics: int = 3) -> None:
    """One run's checkpoints, each with its reasons."""
    table(
        [">STEP", ">SAVED", ">SIZE", "METRICS", "WHY"],
        (
            [
                each.step,
                ago(each.created),
                size(each.size) + (" slim" if each.slimmed else " full"),
                numbers(each.metrics, metrics),
                "; ".join(reasons),
            ]
            for each, reasons in listed
        ),
    )


def name(checkpoint: "Checkpoint") -> str:
    """As a user would type it."""
    return str(checkpoint).removeprefix("default/")
