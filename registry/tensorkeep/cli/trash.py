"""Commands that move checkpoints, attachments and whole runs to the trash, and back."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tensorkeep.cli import output
from tensorkeep.cli.output import AnyTarget, Json, count, say
from tensorkeep.errors import ConflictError, InvalidInputError, NotFoundError
from tensorkeep.records import RunInfo, Trashed, TrashedRun
from tensorkeep.refs import is_model_uri, parse_target
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry

app = typer.Typer()


def _flag(text: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, help=text)
    return option


@app.command(rich_help_panel="Tidy")
def rm(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME", help="A reference; with --run, runs, or project/ for all its runs."
        ),
    ] = None,
    whole: Annotated[bool, _flag("Remove whole runs.", "--run")] = False,
    where: output.Where = None,
    project: Annotated[str | None, typer.Option(help="The same as the argument PROJECT/.")] = None,
    dry_run: Annotated[bool, _flag("Show what would go; change nothing.", "--dry-run")] = False,
    yes: Annotated[bool, _flag("Do not ask first.", "--yes", "-y")] = False,
) -> None:
    """Move a checkpoint, an attachment or whole runs to the trash, for 24 hours."""
    registry, names = output.registry(context), names or []
    if whole:
        names += [] if project is None else [f"{project.removesuffix('/')}/"]
        _remove_runs(registry, _chosen(registry, names, where or []), dry_run=dry_run, ask=not yes)
        return
    if len(names) != 1 or where or project is not None or dry_run:
        raise InvalidInputError(
            "`tensorkeep rm REF` removes one checkpoint or attachment. Several names, --where, "
            "--project and --dry-run are for whole runs, with --run."
        )
    removed = registry.remove(names[0])
    name = removed.ref if "@id:" in names[0] else output.short_name(removed)
    shown = name if "@id:" in names[0] else removed
    say(f"{shown} is in the trash. To undo: tensorkeep undelete {shlex.quote(name)}")
    if "@" not in names[0] and not is_model_uri(names[0]):
        output.warn("That was the run's latest checkpoint. `rm --run` removes a whole run.", "dim")


def _chosen(registry: "Registry", names: list[str], filters: list[str]) -> list[RunInfo]:
    # An empty filter, as from a shell variable that is not set, would match every run.
    if not (names or filters) or not all(map(str.strip, filters)):
        raise InvalidInputError("Name the runs to remove, or give a --where that is not empty.")
    where = " ".join(filters)
    found = [] if names else registry.runs(where=where)
    for target in map(parse_target, names):
        if target.run is None:
            found += registry.runs(target.project, where=where)
            continue
        run = registry.run(str(target))
        if not where or run.id in {each.id for each in registry.runs(run.project, where=where)}:
            found.append(run)
    return list({run.id: run for run in found}.values())


def _try(registry: "Registry", run: RunInfo, *, dry_run: bool) -> TrashedRun | None:
    try:
        # While the question was open, someone may have renamed it in order to keep it.
        if not dry_run and (now := registry.run(run)).ref != run.ref:
            raise ConflictError(f"{run.ref} is called {now.ref} by now, and was not removed.")
        return registry.remove_run(run, dry_run=dry_run)
    except (ConflictError, NotFoundError) as error:
        output.warn(error, "red")
        return None


def _sum(found: list[TrashedRun]) -> str:
    saved, size = sum(each.checkpoints for each in found), sum(each.size for each in found)
    return f"{count(len(found), 'run')} with {count(saved, 'checkpoint')} ({format_size(size)})"


def _remove_runs(registry: "Registry", found: list[RunInfo], *, dry_run: bool, ask: bool) -> None:
    """A run that is refused does not hold up the others, but makes the command fail."""
    if not found:
        say("No run matches.")
        return
    going = {run: entry for run in found if (entry := _try(registry, run, dry_run=True))}
    done = [*going.values()]
    if going:
        output.table(
            ["RUN", "STATUS", ">SAVED", ">SIZE", ">UPDATED"],
            (
                [
                    run.ref.removeprefix("default/"),
                    Text(run.status, "yellow" if run.status in ("interrupted", "lost") else ""),
                    entry.checkpoints,
                    format_size(entry.size),
                    output.ago(run.updated),
                ]
                for run, entry in going.items()
            ),
        )
    if dry_run:
        say(f"This would remove {_sum(done)}. Nothing was changed.")
        return
    if going and ask and sys.stdin.isatty():
        typer.confirm(f"Move {_sum(done)} to the trash?", abort=True, err=True)
    if done := [entry for run in going if (entry := _try(registry, run, dry_run=False))]:
        which = shlex.quote(done[0].ref.removeprefix("default/")) if len(done) == 1 else "RUN"
        say(f"Removed {_sum(done)}. For 24 hours, to undo: tensorkeep undelete --run {which}")
    if len(done) < len(found):
        raise typer.Exit(1)


@app.command(rich_help_panel="Tidy")
def undelete(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME", help="Such as run@1200; with --run, runs, or project/."),
    ],
    whole: Annotated[bool, _flag("Take back whole runs.", "--run")] = False,
) -> None:
    """Take a checkpoint, its optimizer state, an attachment or a run back from the trash."""
    registry = output.registry(context)
    for name in names:
        if whole:
            for run in _trashed(registry, name):
                say(f"{registry.undelete_run(run).ref} is back.")
            continue
        back = registry.undelete(name)
        plan = registry.explain(f"{back.project}/{back.run}")
        say(f"{back.ref if '@id:' in name else back} is back.")
        going = [each.checkpoint.id for each in (*plan.removed, *plan.slimmed)]
        if back.id in (*going, *(each.attachment.id for each in plan.attachments)):
            output.warn("The next pruning will take it again. Pin it, or change the policy.")


def _trashed(registry: "Registry", name: str) -> list[str]:
    if parse_target(name).run:
        return [name]
    if found := registry.trashed_runs(name):
        return [run.ref for run in found]
    raise NotFoundError(f"No run of {name} is in the trash.")


@app.command(rich_help_panel="Tidy")
def trash(
    context: typer.Context,
    target: AnyTarget = None,
    whole: Annotated[bool, _flag("List only whole runs.", "--run")] = False,
    as_json: Json = False,
) -> None:
    """List what is in the trash."""
    registry = output.registry(context)
    items = [] if whole else registry.trash(target)
    runs = registry.trashed_runs(target) if whole or not as_json else []
    if as_json:
        output.print_json(runs or items)
        return
    gone = {(run.project, run.name) for run in runs}
    rows = [_row(e) for e in items if (e.checkpoint.project, e.checkpoint.run) not in gone]
    for run in runs:
        what = f"by hand, with {count(run.checkpoints, 'checkpoint')}"
        rows.append([run.ref.removeprefix("default/"), "run", output.ago(run.removed), what])
    if rows:
        output.table(["WHAT", "PART", ">REMOVED", "WHY"], rows)
    else:
        say("No run is in the trash." if whole else "The trash is empty.")


def _row(item: Trashed) -> list[output.Cell]:
    when, saved = output.ago(item.removed), item.checkpoint
    if item.attachment is None:
        return [output.short_name(saved), item.part, when, item.reason]
    return [
        saved.ref.removeprefix("default/"),
        "attachment",
        when,
        f"{item.attachment}: {item.reason}",
    ]
