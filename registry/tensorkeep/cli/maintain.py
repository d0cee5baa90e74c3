"""Commands that look after the store."""

import signal
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, count, say
from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.backend.interface import Backend

app = typer.Typer()


@app.command(rich_help_panel="Retain")
def schedule(
    context: typer.Context,
    cron: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Run as a service, as in '0 3 * * *' (UTC).")
    ] = None,
    every: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Run as a service, now and then each 1h, say."),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Do one pass now, and exit.")] = False,
    as_json: Json = False,
) -> None:
    """Sync, prune, collect, compact and re-verify, once or on a schedule."""
    from tensorkeep.maintenance import timetable

    if not once and (cron is None) == (every is None):
        raise InvalidInputError("Say when: give one of --cron '0 3 * * *', --every 1h and --once.")
    due = timetable.by_cron(cron) if cron else timetable.every(every or "1h")
    backend, ok = output.backend(context), True
    backend.admin.store_url()  # Fail at once if there is no registry, and not at every pass.
    # A pass is safe to stop anywhere, and SystemExit withdraws its job and frees its lock at once.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(0 if ok else 1))
    if once:
        raise typer.Exit(0 if one_pass(backend, as_json) else 1)

    def announce(when: datetime) -> None:
        if not as_json:
            say(f"The next pass is at {output.stamp(when)} UTC.", "dim")

    for _ in timetable.follow(due, announce):
        ok = one_pass(backend, as_json)


def one_pass(backend: "Backend", as_json: bool = False) -> bool:
    """Run a pass, print what it did, and return whether nothing failed."""
    try:
        done = backend.upkeep.run_pass()
    except TensorkeepError as error:
        output.warn(error, "red")
        return False
    if as_json:
        output.print_json(done)
    elif done is None:
        say("Another scheduler is at work, so this pass was skipped.")
    else:
        say(
            f"{output.stamp(done.finished)} UTC: removed {count(done.removed, 'checkpoint')}, "
            f"slimmed {done.slimmed:,}, freed {format_size(done.bytes_freed)}, "
            f"verified {format_size(done.bytes_verified)}."
        )
    sys.stdout.flush()
    for failure in done.failures if done else ():
        output.warn(failure, "red")
    return not (done and done.failures)


@app.command(rich_help_panel="Maintain")
def gc(
    context: typer.Context,
    empty_trash: Annotated[
        bool, typer.Option("--empty-trash", help="Free all of the trash now. There is no undo.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Free what has had its time in the trash, and what dead jobs left."""
    with output.progress("Collecting"):
        report = output.registry(context).gc(empty_trash=empty_trash)
    if as_json:
        output.print_json(report)
        return
    say(
        f"Freed {format_size(report.bytes_freed)}: {count(report.emptied, 'item')} left the trash, "
        f"{count(report.repacked, 'pack')} rewritten, {count(report.dead_jobs, 'dead job')} closed."
    )
    if report.stayed:
        lines = [f"\n  {each.checkpoint}: {'; '.join(each.reasons)}" for each in report.stayed]
        more = "\n  and more; --json lists all" if lines[20:] else ""
        output.warn(f"{count(len(lines), 'item')} stayed:{''.join(lines[:20])}{more}")
    if report.unknown:
        listed = "".join(f"\n  {name}" for name in report.unknown[:20])
        more = "\n  and more; --json lists all" if len(report.unknown) > 20 else ""
        output.warn(f"The catalog does not know these files, so they were left:{listed}{more}")


@app.command(rich_help_panel="Maintain")
def compact(context: typer.Context, as_json: Json = False) -> None:
    """Store older checkpoints as lossless differences from later ones."""
    with output.progress("Compacting"):
        report = output.registry(context).compact()
    freed = format_size(report.bytes_freed)
    output.result(report, as_json, f"Compacted {count(report.tensors, 'tensor')}, freeing {freed}.")


@app.command(rich_help_panel="Maintain")
def verify(context: typer.Context, as_json: Json = False) -> None:
    """Read everything back and check it. Exits with 1 if anything is damaged."""
    with output.progress("Verifying") as progress:
        report = output.registry(context).verify(progress=progress)
    if as_json:
        output.print_json(report)
    else:
        for damage in report.damaged:
            say(f"{damage.checkpoint} is damaged: {damage.cause}", "red")
            for tensor in damage.tensors:
                say(f"  {tensor}")
        for problem in report.problems:
            say(problem, "red")
        found = [
            count(len(each), noun)
            for each, noun in ((report.damaged, "damaged checkpoint"), (report.problems, "problem"))
            if each
        ]
        say(
            f"Checked {format_size(report.bytes_checked)}: {' and '.join(found) or 'all is whole'}."
        )
        if report.damaged:
            say("Restore the files named from a backup, or `tensorkeep rm` those checkpoints.")
    raise typer.Exit(0 if report.ok else 1)


@app.command(rich_help_panel="Maintain")
def rebuild(
    context: typer.Context,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="The store, if the catalog cannot say where.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Recover a catalog that was lost, or restored from an old backup, from the store."""
    with output.progress("Reading the store"):
        report = output.registry(context, store=store).rebuild()
    if as_json:
        output.print_json(report)
    else:
        say(
            f"The catalog has {count(report.runs, 'run')} and "
            f"{count(report.checkpoints, 'checkpoint')}, with {report.trashed:,} more in the trash."
        )
        if report.lost:
            say("Only the catalog held these, so they are not recovered:")
            say("\n".join(f"  {each}" for each in report.lost))
        say("Retention is off. `tensorkeep policy set` turns it on for a run or a project.")
        for problem in report.problems:
            output.warn(problem, "red")
    raise typer.Exit(1 if report.problems else 0)
