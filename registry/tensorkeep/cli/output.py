"""What the commands share: common options, the registry they act on, and how they print."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorkeep.tasks import Progress
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry
    from tensorkeep.backend.interface import Backend
    from tensorkeep.records import Checkpoint

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RefArgument = Annotated[
    str,
    typer.Argument(metavar="REF", help="Such as run, run@1200, run@best or models:/name@alias."),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="As [project/]name.")]
TARGET = "A run, or project/ for a whole project."
AnyTarget = Annotated[
    str | None, typer.Argument(metavar="TARGET", help=f"{TARGET} By default, all.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="FILTER", help="Such as 'lr<0.01 tags.stage=candidate'. May repeat."),
]
Key = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The entry with the weights, if the state has several."),
]
Cell = str | int | Text | None
T = TypeVar("T")
_LEAST_CUT = 16

# Names and values are the user's text, so nothing in them is read as markup.
console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def registry(context: typer.Context, **options: Any) -> "Registry":
    """Open the registry that `--url` names."""
    from tensorkeep.api.registry import Registry

    return Registry(context.obj, **options)


def backend(context: typer.Context, **options: Any) -> "Backend":
    """Open the registry's backend, for what `Registry` does not offer, such as tokens."""
    from tensorkeep.api.registry import backend_of

    return backend_of(registry(context, **options))


def printable(text: object) -> str:
    """Spell out control characters, so that stored text cannot drive the terminal."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text)
    )


def say(text: object = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: object, style: str = "yellow") -> None:
    errors.print(printable(text), style=style, soft_wrap=True)


def _json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _json_value(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in dict.items(value)}
    if isinstance(value, list | tuple | set | frozenset):
        return [_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, datetime) else value


def print_json(value: Any) -> None:
    """Print strict JSON, in which non-finite numbers are "NaN", "Infinity" and "-Infinity"."""
    indent = 2 if console.is_terminal else None
    sys.stdout.write(json.dumps(_json_value(value), indent=indent, default=str) + "\n")


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A column whose title starts with `>` is aligned to the right.

    The last ones may start with `~`. A terminal cuts or drops those, to keep each row on a line.
    """
    titles = [title[1:] if title[0:1] in (">", "~") else title for title in columns]
    cells = [
        [c if isinstance(c, Text) else Text(printable("" if c is None else c)) for c in row]
        for row in rows
    ]
    if console.is_terminal and len(cells) <= 200:
        grid = Table(box=None, pad_edge=False, header_style="bold")
        limits = _limits(columns, [titles, *([cell.plain for cell in row] for row in cells)])
        for column, title, limit in zip(columns, titles, limits, strict=False):
            right = column.startswith(">")
            grid.add_column(
                title,
                justify="right" if right else "left",
                no_wrap=right or bool(limit),
                overflow="ellipsis" if limit else "fold",
                max_width=limit,
            )
        for row in cells:
            grid.add_row(*row[: len(limits)])
        console.print(grid)
        return
    # Not with rich: grep needs each row on one line, and rich takes seconds for thousands of rows.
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


def _limits(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> list[int | None]:
    """For each column that is shown: None, or for one with `~` its share of the room left."""
    widths = [max(map(cell_len, column)) + 2 for column in zip(*lines, strict=True)]
    whole = sum(not column.startswith("~") for column in columns)
    room = console.width + 2 - sum(widths[:whole])
    wanted = widths[whole:][: max(room // _LEAST_CUT, 0)]
    while sum(wanted) > room:
        wanted[wanted.index(max(wanted))] -= 1
    return [*[None] * whole, *(width - 2 for width in wanted)]


def listing(
    found: Sequence[T],
    as_json: bool,
    columns: Sequence[str],
    row: Callable[[T], Sequence[Cell]],
    *,
    empty: str,
) -> None:
    """Print records as JSON or as a table. The message `empty` replaces a table with no rows."""
    if as_json:
        print_json(found)
    elif found:
        table(columns, map(row, found))
    else:
        say(empty)


def result(value: Any, as_json: bool, text: str) -> None:
    """Print `value` as JSON, or else `text`, which describes it."""
    if as_json:
        print_json(value)
    else:
        say(text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def numbers(metrics: Mapping[str, float], most: int | None = None) -> str:
    """Spell metrics as `name=value`. Those after the first `most` are only counted."""
    shown = [f"{name}={value:.4g}" for name, value in list(metrics.items())[:most]]
    hidden = len(metrics) - len(shown)
    return "  ".join(shown) + (f"  +{hidden}" if hidden else "")


def shape(sizes: Sequence[int] | None) -> str:
    return "null" if sizes is None else "×".join(map(str, sizes)) or "scalar"


def stamp(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def ago(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """Show a progress bar on a terminal, and yield the function that moves it."""
    if not errors.is_terminal:
        yield lambda done, total: None
        return
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=errors,
        transient=True,
    ) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def checkpoints(
    listed: Iterable[tuple["Checkpoint", Sequence[str]]],
    metrics: int = 3,
    *,
    with_runs: bool = False,
) -> None:
    """Print a table of checkpoints, each with the plan's reasons for it."""
    table(
        ["RUN", ">STEP", ">SAVED", ">SIZE", "METRICS", "WHY"][not with_runs :],
        (
            (
                each.run,
                each.step,
                ago(each.created),
                format_size(each.size) + (" slim" if each.slimmed else " full"),
                numbers(each.metrics, metrics),
                "; ".join(reasons),
            )[not with_runs :]
            for each, reasons in listed
        ),
    )


def short_name(checkpoint: "Checkpoint") -> str:
    """The checkpoint's `run@step`, with its project unless that is the default one."""
    return str(checkpoint).removeprefix("default/")


def attachment_name(run: str, step: int | None, name: str) -> str:
    return f"{run.removeprefix('default/')}{'' if step is None else f'@{step}'} {name}"
