"""`tensorkeep serve` and `tensorkeep token`: the server, and who may use it."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.maintain import one_pass
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.installed import needed_for
from tensorkeep.records import Token, TokenScope
from tensorkeep.refs import check_name
from tensorkeep.settings import registry_url
from tensorkeep.units import parse_duration

if TYPE_CHECKING:
    from tensorkeep.backend.interface import Backend

app = typer.Typer()
token = typer.Typer(help="Make, list and revoke the server's tokens.", no_args_is_help=True)
app.add_typer(token, name="token", rich_help_panel="Serve")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what uses the token.")]


@app.command("serve", rich_help_panel="Serve")
def serve(
    context: typer.Context,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 serves other machines too.")
    ] = "127.0.0.1",
    schedule: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Also do the scheduler's pass, now and each 1h, say."),
    ] = None,
) -> None:
    """Serve the registry over HTTP, to trainers, evaluators and readers."""
    interval = None if schedule is None else parse_duration(schedule, "--schedule")
    backend = output.backend(context)
    with needed_for("The server", "Install the full tensorkeep with its `server` extra."):
        from tensorkeep.server.app import serve
        from tensorkeep.server.schedule import scheduled

    def announce(address: str) -> None:
        output.say(f"Serving {backend.label} at {address} (Ctrl+C stops it).")
        output.say(f"Its routes are described at {address}/docs", "dim")
        if host == "127.0.0.1":
            output.say("Only this machine can reach it; --host 0.0.0.0 serves others too.", "dim")
        if all(each.revoked for each in backend.admin.tokens()):
            output.warn(
                "No client can use it until `tensorkeep token create NAME` makes a token. "
                "A trainer's needs `--scope train`."
            )

    def beside(served: "Backend") -> AbstractContextManager[None]:
        return scheduled(lambda: one_pass(served), interval) if interval else nullcontext()

    try:
        serve(registry_url(context.obj), host, port, announce, beside)
    except NotFoundError:
        raise NotFoundError(
            f"No registry at {backend.label} to serve. Name yours with --url or $TENSORKEEP_URL, "
            "or make one there: `tensorkeep init`, then `tensorkeep token create NAME --scope "
            "train` for its trainers."
        ) from None


@token.command("create")
def create(
    context: typer.Context,
    name: Name,
    scope: Annotated[
        TokenScope,
        typer.Option(
            help="Each adds to the one before: `evaluate` records results, "
            "`train` writes runs, `manage` pins, promotes, removes and prunes."
        ),
    ] = "read",
    project: Annotated[
        str | None, typer.Option(metavar="P", help="Limit it to one project.")
    ] = None,
    hide_secrets: Annotated[
        bool, typer.Option("--hide-secrets", help="Give it *** for the secrets in configs.")
    ] = False,
) -> None:
    """Print a new token. Only its hash is stored, so this is the one time it is shown."""
    check_name(name, "token")
    if hide_secrets and scope not in ("read", "evaluate"):
        raise InvalidInputError(
            "--hide-secrets is for `read` and `evaluate` tokens. A trainer that resumes needs its "
            "state as it was saved."
        )
    limit = None if project is None else check_name(project.removesuffix("/"), "project")
    output.say(output.backend(context).admin.create_token(name, scope, limit, hide_secrets))


@token.command("list")
def list_tokens(context: typer.Context, as_json: output.Json = False) -> None:
    """List the tokens, without their secrets."""
    found = output.backend(context).admin.tokens()
    columns = ["name", "scope", "project", "created", "revoked"]
    empty = "No tokens. `tensorkeep token create NAME` makes one."
    output.listing(found, as_json, columns, _token_row, empty=empty)


def _token_row(each: Token) -> list[output.Cell]:
    revoked = output.stamp(each.revoked) if each.revoked else None
    scope = f"{each.scope}, no secrets" if each.hide_secrets else each.scope
    return [each.name, scope, each.project or "(all)", output.stamp(each.created), revoked]


@token.command("revoke")
def revoke(context: typer.Context, name: Name) -> None:
    """Refuse a token from its next request on."""
    output.backend(context).admin.revoke_token(name)
    output.say(f"Revoked the token {name}.")
