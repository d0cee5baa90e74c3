"""The `tensorkeep` command."""

import logging
import os
import sys
from typing import Annotated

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

app = typer.Typer(
    help="A checkpoint registry for PyTorch teams.",
    no_args_is_help=True,
    add_completion=False,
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


@app.callback()
def _options(
    context: typer.Context,
    url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The registry: a folder, postgresql://… or http(s)://…. "
            "By default $TENSORKEEP_URL, else ./.tensorkeep.",
        ),
    ] = None,
) -> None:
    context.obj = url


class _Warnings(logging.Handler):
    """Prints the library's log records on stderr, in the commands' own style."""

    def emit(self, record: logging.LogRecord) -> None:
        output.warn(self.format(record))


def main() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    log = logging.getLogger("tensorkeep")
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False
    try:
        app(prog_name="tensorkeep")
    except TensorkeepError as error:
        output.warn(error, "red")
        sys.exit(1)
