"""The `copy` command."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.errors import InvalidInputError
from tensorkeep.records import Checkpoint, CopyReport
from tensorkeep.tasks import aside
from tensorkeep.units import format_size

app = typer.Typer()


@app.command("copy", rich_help_panel="Move")
def copy(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A run, project/, or a checkpoint as run@1200.")
    ],
    to: Annotated[
        str | None,
        typer.Argument(metavar="URL", help="Where to: a folder, postgresql://… or http(s)://…."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="In place of TARGET: every run of the registry.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow the training, until it ends and all is copied.")
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Copy runs to another registry. Only what is missing there moves, so it can be repeated.

    If both are servers, the token for URL is $TENSORKEEP_TO_TOKEN.
    """
    from tensorkeep.api.registry import backend_of, destination
    from tensorkeep.transfer import copy as copying
    from tensorkeep.transfer.tally import Tally

    if everything == (to is not None):
        raise InvalidInputError(
            "Say what to copy and where to: `tensorkeep copy TARGET URL`, or "
            "`tensorkeep copy --all URL` for every run."
        )
    what, url = (None, target) if to is None else (target, to)
    source = output.registry(context)

    def arrived(checkpoint: Checkpoint) -> None:
        # On the progress bar's stream, which keeps the two apart.
        output.warn(f"Copied {output.short_name(checkpoint)} ({format_size(checkpoint.size)})", "")

    other = destination(source, url)
    ends = backend_of(source), what, backend_of(other)
    with output.progress(f"Copying to {other.url}") as progress:
        tally = Tally(progress, arrived if watch and not as_json else None)
        aside(lambda: copying.copy(*ends, tally, watch=watch))
    report = tally.report()
    if report.runs or as_json or not tally.failures:
        output.result(report, as_json, _summary(report, other.url, whole=not tally.failures))
    tally.raise_failures()


def _summary(report: CopyReport, url: str, *, whole: bool) -> str:
    counts = {"checkpoint": len(report.checkpoints), "attachment": report.attachments}
    counts["logged point"] = report.points
    new = [output.count(number, noun) for noun, number in counts.items() if number]
    runs = output.count(report.runs, "run")
    if new:
        listed = " and ".join(filter(None, [", ".join(new[:-1]), new[-1]]))
        lines = [f"Copied {listed} of {runs} to {url}, moving {format_size(report.bytes_moved)}."]
    else:
        lines = [f"{url} is up to date with {runs}." if whole else f"Nothing new reached {url}."]
    if new and report.present:
        lines.append(f"Already there: {report.present:,}.")
    if report.removed:
        lines.append(f"Left out, as removed there: {report.removed:,}.")
    return "\n".join(lines)
