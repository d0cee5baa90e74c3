"""The `import` and `export` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.errors import advice_for_commands
from tensorkeep.refs import DEFAULT_PROJECT
from tensorkeep.tasks import aside
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.transfer.importer import Outcome

app = typer.Typer()


@app.command("import", rich_help_panel="Move")
def import_(
    context: typer.Context,
    path: Annotated[
        Path, typer.Argument(readable=False, help="A checkpoint, a folder or a tree of runs.")
    ],
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Put everything into this run.")
    ] = None,
    project: Annotated[str, typer.Option(metavar="NAME", help="The runs' project.")] = (
        DEFAULT_PROJECT
    ),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be imported, and write nothing.")
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Bring in existing checkpoints, without running any code in them."""
    from tensorkeep.transfer.importer import import_each

    backend = output.backend(context)
    with output.progress(f"Reading {path}") as progress:
        steps = import_each(backend, path, run, project, dry_run=dry_run, progress=progress)
        outcomes = aside(lambda: list(steps))
    if as_json:
        output.print_json(outcomes)
    else:
        _report(outcomes, path.expanduser().absolute(), dry_run)
    if any(each.status == "skipped" for each in outcomes):
        raise typer.Exit(1)


def _report(outcomes: list["Outcome"], root: Path, dry_run: bool) -> None:
    def short(path: Path) -> str:
        return str(path.relative_to(root)) if root in path.parents else path.name

    new = [each for each in outcomes if each.status == "new"]
    known = [each for each in outcomes if each.status == "known"]
    skipped = [each for each in outcomes if each.status == "skipped"]
    rows: list[list[output.Cell]] = [
        [each.run, each.step, short(each.path), output.numbers(each.metrics, 2), each.note]
        for each in sorted([*new, *known], key=lambda each: (each.run, each.step))
    ]
    if rows:
        output.table(["run", ">step", "from", "metrics", "note"], rows)
        output.say()
    if inert := sorted({name for each in new for name in each.inert}):
        output.say(f"Read as inert data, with no code run: {', '.join(inert)}")
    for each in skipped:
        output.warn(f"Skipped: {short(each.path)} {each.note}.")
    summary = f"{'Would import' if dry_run else 'Imported'} {output.count(len(new), 'checkpoint')}"
    if new:
        summary += f" into {output.count(len({each.run for each in new}), 'run')}"
    if known:
        summary += f"; {len(known):,} already there"
    output.say(f"{summary}; {len(skipped):,} skipped." if skipped else f"{summary}.")


@app.command("export", rich_help_panel="Move")
def export(
    context: typer.Context,
    ref: output.RefArgument,
    file: Annotated[
        Path, typer.Argument(help="NAME.safetensors for the weights, NAME.pt for the whole state.")
    ],
    key: output.Key = None,
) -> None:
    """Write a checkpoint as a file that needs no tensorkeep to read."""
    with output.progress(f"Writing {file}"), advice_for_commands():
        path = output.registry(context).export(ref, file, key=key)
    output.say(f"Wrote {path} ({format_size(path.stat().st_size)}).")
