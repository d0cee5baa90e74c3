"""Commands that find runs, and tag and rename them."""

import csv
import sys
from collections.abc import Sequence
from itertools import compress
from typing import Annotated, Any

import typer
from rich.text import Text

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, RunArgument, say
from tensorkeep.errors import InvalidInputError
from tensorkeep.records import RunInfo
from tensorkeep.refs import parse_ranking
from tensorkeep.units import format_size

app = typer.Typer()
_STATUS_COLOURS = {"running": "green", "failed": "red", "interrupted": "yellow", "lost": "yellow"}


@app.command(rich_help_panel="Look")
def runs(
    context: typer.Context,
    within: Annotated[
        str | None, typer.Argument(metavar="PROJECT", help="By default, all projects.")
    ] = None,
    project: Annotated[str | None, typer.Option(help="The same as PROJECT.")] = None,
    where: output.Where = None,
    sort: Annotated[
        str | None, typer.Option(metavar="RULE", help="Best first, as in val_loss:min.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every column as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """List the runs, oldest first; or filter and rank them."""
    if (as_csv and as_json) or (within and project):
        raise InvalidInputError("Give only one of --csv and --json, and of PROJECT and --project.")
    project, strict = within or project, as_csv or within
    found = output.registry(context).runs(
        project, where=" ".join(where or ()) or ("" if strict else None), sort=sort
    )
    if as_csv:
        _print_csv(found, sort)
    elif as_json:
        output.print_json(found)
    elif found:
        _print_table(found, sort)
    elif where:
        say("No run matches.")
    elif not project:
        say(
            "No runs yet. `Registry.start_run`, `tensorkeep import` or `tensorkeep demo` adds some."
        )


def _print_table(found: Sequence[RunInfo], sort: str | None) -> None:
    columns = {
        "RUN": True,
        f">BEST {sort and parse_ranking(sort).metric}": bool(sort),
        **dict.fromkeys(["STATUS", ">STEP", ">SAVED", ">SIZE", ">UPDATED"], True),
        "~METRICS": not sort,
        "~TAGS": any(run.tags for run in found),
        "~NOTE": any(run.note for run in found),
    }
    rows = ([*compress(_row(run), columns.values())] for run in found)
    output.table([*compress(columns, columns.values())], rows)


def _row(run: RunInfo) -> list[output.Cell]:
    results = {name: x for name, x in run.results.items() if name not in run.metrics}
    return [
        run.ref.removeprefix("default/"),
        None if run.score is None else f"{run.score:.5g}",
        Text(run.status, _STATUS_COLOURS.get(run.status, "")),
        run.last_step,
        run.checkpoints,
        format_size(run.size),
        output.ago(run.updated),
        output.numbers(run.metrics | results, 3),
        _tags(run).replace("\n", " "),
        " ".join((run.note or "").split())[:200],
    ]


def _tags(run: RunInfo) -> str:
    return "  ".join(f"{name}={text}" for name, text in run.tags.items())


def _print_csv(found: Sequence[RunInfo], sort: str | None) -> None:
    from tensorkeep.search.table import rows

    columns, table = rows(found, sort)
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in table)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_cell, line) for line in lines)


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = output.printable(value)
    # A spreadsheet would evaluate text that starts like a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


@app.command(rich_help_panel="Tidy")
def annotate(
    context: typer.Context,
    run: RunArgument,
    tag: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=TEXT", help="Set a tag; NAME= removes it. May repeat."),
    ] = None,
    note: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Replace the note; '' removes it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Tag a run, or write a note on it. With no option, show its tags and note."""
    tags: dict[str, str | None] = {}
    for pair in tag or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise InvalidInputError(f"A tag is NAME=TEXT, or NAME= to remove it; got {pair!r}.")
        tags[name.strip()] = text.strip() or None
    registry = output.registry(context)
    changing = tags or note is not None
    now = registry.annotate(run, tags=tags, note=note) if changing else registry.run(run)
    lines = [now.ref, f"  tags  {_tags(now) or 'none'}", f"  note  {now.note or 'none'}"]
    output.result(now, as_json, "\n".join(line.replace("\n", "\n        ") for line in lines))


@app.command(rich_help_panel="Tidy")
def rename(
    context: typer.Context,
    run: RunArgument,
    new: Annotated[
        str,
        typer.Argument(metavar="NEW", help="A name within its project, project/name, or project/."),
    ],
    as_json: Json = False,
) -> None:
    """Give a run another name, or move it to another project."""
    registry = output.registry(context)
    old = registry.run(run)
    now = registry.rename(old, new)
    output.result(now, as_json, f"{old.ref} is now {now.ref}.")
    if now.project != old.project and (going := registry.explain(now).removed):
        output.warn(
            f"The next pruning will remove {output.count(len(going), 'checkpoint')} of it. "
            "`tensorkeep ls` says why."
        )
