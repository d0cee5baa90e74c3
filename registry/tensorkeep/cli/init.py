"""The `init` and `migrate` commands."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.settings import without_secrets

app = typer.Typer()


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
    off = (mlflow or "").lower() in ("off", "false", "none")
    backend = output.backend(context, store=store, mlflow=False if off else mlflow)
    created = backend.admin.initialize()
    output.say(f"{'Created' if created else 'Found'} the registry {backend.label}")
    output.say(f"  store   {backend.admin.store_url()}")
    output.say(f"  MLflow  {without_secrets(backend.admin.mlflow_uri() or 'off')}")


@app.command(rich_help_panel="Start")
def migrate(context: typer.Context) -> None:
    """Bring the catalog up to this version's schema."""
    backend = output.backend(context)
    before, after = backend.admin.migrate()
    change = "is up to date, at" if before == after else f"went from schema {before} to"
    output.say(f"The catalog of {backend.label} {change} schema {after}.")
