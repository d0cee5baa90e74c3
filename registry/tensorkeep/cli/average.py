"""The `average` command."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.errors import advice_for_commands
from tensorkeep.units import format_size

app = typer.Typer()


@app.command(rich_help_panel="Move")
def average(
    context: typer.Context,
    refs: Annotated[
        list[str],
        typer.Argument(metavar="REF", help="Such as run@1100 run@1200, or a@best b@best."),
    ],
    run: Annotated[
        str, typer.Option(metavar="NAME", help="The run that gets the result. It may be new.")
    ],
    weight: Annotated[
        list[float] | None,
        typer.Option(metavar="W", help="How much a REF counts. Give it once for each, in order."),
    ] = None,
    key: output.Key = None,
    as_json: output.Json = False,
) -> None:
    """Store the mean of several checkpoints' weights."""
    what = output.count(len(refs), "checkpoint")
    with output.progress(f"Averaging {what}"), advice_for_commands():
        made = output.registry(context).average(refs, run=run, weights=weight or None, key=key)
    text = f"Averaged {what} into {output.short_name(made)} ({format_size(made.size)})."
    output.result(made, as_json, text)
