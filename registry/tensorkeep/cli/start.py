"""Commands to begin with: demo, init and migrate."""

import os
import shlex
import sys
from typing import Annotated

import typer

from tensorkeep.cli import output

app = typer.Typer()


@app.command(rich_help_panel="Start")
def demo(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The dashboard's port.")] = 8501,
) -> None:
    """Train on handwritten digits, and show what the registry made of it."""
    from tensorkeep.cli.tour import tour

    registry = output.registry(context)
    tour(registry)
    if sys.stdout.isatty():
        from tensorkeep.cli.ui import serve_dashboard

        serve_dashboard(context.obj, port)
    else:
        where = f" --url {shlex.quote(registry.url)}" if context.obj else ""
        found = os.path.dirname(sys.argv[0]) in os.get_exec_path()  # noqa: PTH120
        command = "tensorkeep" if found else f"{shlex.quote(sys.executable)} -m tensorkeep"
        output.say(f"See it in the dashboard with: {command}{where} ui")


@app.command(rich_help_panel="Start")
def init(
    context: typer.Context,
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="For the bytes: a folder or s3://bucket/prefix."),
    ] = None,
    mlflow: Annotated[
        str | None, typer.Option(metavar="URI", help="The MLflow to mirror to, or `off`.")
    ] = None,
) -> None:
    """Create a registry, or change the MLflow of one that exists."""
    from tensorkeep.api.setup import initialize
    from tensorkeep.settings import without_secrets

    off = (mlflow or "").lower() in ("off", "false", "none")
    registry = output.registry(context, store=store, mlflow=False if off else mlflow)
    created = initialize(registry._vault)
    output.say(f"{'Created' if created else 'Found'} the registry {registry.url}")
    output.say(f"  store   {registry._vault.store.url}")
    output.say(f"  MLflow  {without_secrets(registry.mlflow_uri or 'off')}")


@app.command(rich_help_panel="Start")
def migrate(context: typer.Context) -> None:
    """Bring the catalog up to this version's schema."""
    from tensorkeep.api.setup import upgrade

    registry = output.registry(context)
    before, after = upgrade(registry._vault)
    change = "is up to date, at" if before == after else f"went from schema {before} to"
    output.say(f"The catalog of {registry.url} {change} schema {after}.")
