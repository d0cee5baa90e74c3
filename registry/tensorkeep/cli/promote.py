"""Commands that talk to MLflow."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, RefArgument
from tensorkeep.errors import advice_for_commands

app = typer.Typer()


@app.command(rich_help_panel="Move")
def promote(
    context: typer.Context,
    ref: RefArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model's name.")],
    alias: Annotated[str | None, typer.Option(help="Point this alias at the new version.")] = None,
    key: output.Key = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PKG.MOD:FUNCTION",
            help="Builds the model, so that MLflow can serve it. Only MLflow's load runs it.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a checkpoint a version in MLflow's Model Registry, which protects it."""
    with output.progress("Registering"), advice_for_commands():
        version = output.registry(context).promote(ref, name, alias=alias, key=key, model=model)
    also = f" and models:/{version.name}@{version.alias}" if version.alias else ""
    uri = f"models:/{version.name}/{version.version}"
    entry = f" ({version.key})" if version.key else ""
    output.result(version, as_json, f"{version.checkpoint}{entry} is now {uri}{also}")


@app.command(rich_help_panel="Move")
def sync(
    context: typer.Context,
    forget: Annotated[
        bool,
        typer.Option(
            "--forget", help="Give up what MLflow has lost, which then protects no checkpoint."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Send MLflow what it has not heard yet."""
    registry = output.registry(context)
    with output.progress("Sending to MLflow"):
        report = registry.sync(forget=forget)
    if as_json:
        output.print_json(report)
    elif registry.mlflow_uri is None:
        output.say("This registry has no MLflow mirror. `tensorkeep init --mlflow URI` sets one.")
    else:
        rest = f"{report.left:,} still to send" if report.left else "MLflow is up to date"
        output.say(f"Sent {output.count(report.sent, 'item')}; {rest}.")
    if report.left:
        raise typer.Exit(1)
