"""`tensorkeep serve` and `tensorkeep token`: the weights server, and who may use it."""

from enum import StrEnum
from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.errors import UnavailableError
from tensorkeep.refs import check_name

app = typer.Typer()
token = typer.Typer(help="Make, list and revoke the server's tokens.", no_args_is_help=True)
app.add_typer(token, name="token", rich_help_panel="Evaluate")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what uses the token.")]


class Scope(StrEnum):
    read = "read"
    evaluate = "evaluate"


@app.command("serve", rich_help_panel="Evaluate")
def serve(
    context: typer.Context,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 serves other machines too.")
    ] = "127.0.0.1",
) -> None:
    """Serve weights and take evaluation results over HTTP."""
    from tensorkeep.catalog import tokens

    vault = output.registry(context)._vault
    try:
        from tensorkeep.remote import server
    except ImportError as error:
        raise UnavailableError(
            f"The server needs {error.name}. Install tensorkeep with its `server` extra."
        ) from None

    def announce(address: str) -> None:
        output.say(f"Serving {vault.label} at {address} (Ctrl+C stops it).")
        output.say(f"Its routes are described at {address}/docs", "dim")
        if all(each.revoked for each in vault.query(tokens.every)):
            output.warn("No client can use it until `tensorkeep token create NAME` makes a token.")

    server.serve(vault, host, port, announce)


@token.command("create")
def create(
    context: typer.Context,
    name: Name,
    scope: Annotated[
        Scope, typer.Option(help="`evaluate` may also record results and watch runs.")
    ] = Scope.read,
    project: Annotated[
        str | None, typer.Option(metavar="P", help="Limit it to one project.")
    ] = None,
) -> None:
    """Print a new token. Only its hash is stored, so this is the one time it is shown."""
    from tensorkeep.catalog import tokens

    check_name(name, "token")
    limit = None if project is None else check_name(project.removesuffix("/"), "project")
    vault = output.registry(context)._vault
    vault.open()
    with vault.database.write() as tx:
        secret = tokens.create(tx, name, scope.value, limit)
    output.say(secret)


@token.command("list")
def listing(context: typer.Context, as_json: output.Json = False) -> None:
    """List the tokens, without their secrets."""
    from tensorkeep.catalog import tokens

    found = output.registry(context)._vault.query(tokens.every)
    if as_json:
        output.print_json(found)
    elif not found:
        output.say("No tokens. `tensorkeep token create NAME` makes one.")
    else:
        output.table(
            ["name", "scope", "project", "created", "revoked"],
            (
                [
                    each.name,
                    each.scope,
                    each.project or "(all)",
                    output.stamp(each.created),
                    output.stamp(each.revoked) if each.revoked else None,
                ]
                for each in found
            ),
        )


@token.command("revoke")
def revoke(context: typer.Context, name: Name) -> None:
    """Refuse a token from its next request on."""
    from tensorkeep.catalog import tokens

    vault = output.registry(context)._vault
    vault.open()
    with vault.database.write() as tx:
        tokens.revoke(tx, name)
    output.say(f"Revoked the token {name}.")
