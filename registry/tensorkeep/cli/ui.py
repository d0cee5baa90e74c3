"""`tensorkeep ui`: the dashboard."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.errors import NotFoundError
from tensorkeep.installed import FULL, needed_for

app = typer.Typer()


@app.command("ui", rich_help_panel="Start")
def ui(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="N", help="By default 8501, or the next free one."),
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A folder of HDF5 files to offer. May be repeated."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Disable all that changes the registry.")
    ] = False,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="Any but a loopback address needs $TENSORKEEP_UI_PASSWORD or --behind-proxy.",
        ),
    ] = "127.0.0.1",
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="A proxy in front signs people in.")
    ] = False,
) -> None:
    """Serve the dashboard."""
    with needed_for("The dashboard", FULL):
        from tensorkeep_dashboard.context import Context
        from tensorkeep_dashboard.server import serve

    folders = tuple(folder.expanduser().resolve() for folder in data or ())
    for folder in folders:
        if not folder.is_dir():
            raise NotFoundError(f"{folder} is not a folder. Give --data a folder of HDF5 files.")
    registry = output.registry(context)
    serve(
        Context(registry, folders, read_only),
        host=host,
        port=port,
        password=os.environ.get("TENSORKEEP_UI_PASSWORD"),
        behind_proxy=behind_proxy,
        announce=lambda address: output.say(
            f"The dashboard of {registry.url} is at {address} (Ctrl+C stops it)."
        ),
    )
