"""The `tensorkeep` command."""

import logging
import os
import sys
from typing import Annotated, Any

import typer

from tensorkeep.cli import (
    average,
    copy,
    demo,
    evaluate,
    init,
    look,
    maintain,
    move,
    output,
    promote,
    retain,
    runs,
    samples,
    serve,
    trash,
    ui,
)
from tensorkeep.errors import TensorkeepError
from tensorkeep.installed import own_version

app = typer.Typer(
    help="A checkpoint registry for PyTorch teams.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for _group in (
    demo,
    init,
    ui,
    runs,
    look,
    samples,
    move,
    copy,
    average,
    promote,
    trash,
    retain,
    maintain,
    evaluate,
    serve,
):
    app.add_typer(_group.app)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tensorkeep {own_version()}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",  # Typer 0.27 would name it after the metavar, as --URL.
            metavar="URL",
            help="The registry: a folder, postgresql://… or http(s)://…. "
            "By default $TENSORKEEP_URL, else ./.tensorkeep.",
        ),
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    context.obj = url


def _hide_types_of_flags(command: Any) -> None:
    """Typer's help puts `<bool>` beside a flag, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for child in getattr(command, "commands", {}).values():
        _hide_types_of_flags(child)


class _Warnings(logging.Handler):
    """Prints the library's log records on stderr, in the commands' own style."""

    def emit(self, record: logging.LogRecord) -> None:
        output.warn(self.format(record))


def main() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    log = logging.getLogger("tensorkeep")
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False
    command = typer.main.get_command(app)
    _hide_types_of_flags(command)
    try:
        command(prog_name="tensorkeep")
    except TensorkeepError as error:
        output.warn(error, "red")
        sys.exit(1)
