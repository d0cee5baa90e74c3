"""Commands that show what a registry holds."""

from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, RefArgument, say, shape
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Attachment, Checkpoint, TensorChange
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry

app = typer.Typer()
_PENDING = {"remove": "to be removed: ", "slim": "to be slimmed: ", "keep": ""}
_FIRST_TENSORS = 12


def _reasons(fate: str, reasons: tuple[str, ...]) -> list[str]:
    """Mark the last reason with what the next pruning will do, if it will do anything."""
    return [*reasons[:-1], _PENDING[fate] + reasons[-1]]


@app.command(rich_help_panel="Look")
def ls(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="As [project/]name, or project/.")],
    as_json: Json = False,
) -> None:
    """List the checkpoints of a run or a project, and why each is kept."""
    registry = output.registry(context)
    saved, plan = registry.checkpoints(run), registry.explain(run)
    reasons = {each.checkpoint.id: _reasons(fate, each.reasons) for fate, each in plan.fates()}
    if as_json:
        output.print_json([vars(each) | {"reasons": reasons.get(each.id, [])} for each in saved])
    elif not saved:
        say(f"{run} has no checkpoints.")
    else:
        listed = ((each, reasons.get(each.id, ())) for each in saved)
        output.checkpoints(listed, with_runs=run.endswith("/"))
    for warning in plan.warnings:
        output.warn(warning)


@app.command(rich_help_panel="Look")
def show(
    context: typer.Context,
    ref: RefArgument,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    as_json: Json = False,
) -> None:
    """Show one checkpoint: its metrics, its parents, its config and its tensors."""
    from tensorkeep import configs

    registry = output.registry(context)
    checkpoint = registry.get(ref)
    tensors, evaluations = registry.tensors(checkpoint), registry.evaluations(checkpoint)
    config = configs.redacted(configs.plain(registry.config(checkpoint)))
    if as_json:
        contents = {"config": config, "tensors": tensors, "evaluations": evaluations}
        output.print_json(vars(checkpoint) | contents)
        return
    flags = [flag for flag in ("pinned", "slimmed", "trashed") if getattr(checkpoint, flag)]
    say(str(checkpoint) + (f" ({', '.join(flags)})" if flags else ""), "bold")
    say(f"  reference  {checkpoint.ref}")
    say(f"  saved      {output.stamp(checkpoint.created)} UTC")
    say(f"  size       {format_size(checkpoint.size)} in {output.count(len(tensors), 'tensor')}")
    say(f"  metrics    {output.numbers(checkpoint.metrics) or 'none'}")
    for place, parent in enumerate(checkpoint.parents):
        say(f"  {'' if place else 'parents':<10} {_parent(registry, parent)}")
    for each in evaluations:
        if each.status != "done":
            say(f"  evaluation {each.name}: {each.error or each.status}")
    if config:
        say("\nConfig", "bold")
        say("\n".join(f"  {line}" for line in configs.to_yaml(config).splitlines()))
    shown = tensors if everything else tensors[:_FIRST_TENSORS]
    if shown:
        say()
        output.table(
            ["SAVED AS", "SERVED AS", "DTYPE", "SHAPE", ">SIZE"],
            ([t.name, t.normalized, t.dtype, shape(t.shape), format_size(t.size)] for t in shown),
        )
    if len(shown) < len(tensors):
        say(f"and {len(tensors) - len(shown):,} more; --all lists them.", "dim")


def _parent(registry: "Registry", ref: str) -> str:
    """The reference, and what it is called now or what has become of it."""
    try:
        parent = registry.get(ref)
        if not parent.trashed:
            return f"{ref} ({output.short_name(parent)})"
        *_, item = (e for e in registry.trash(_run_of(parent)) if e.checkpoint.id == parent.id)
        return (
            f"{ref} ({parent}, in the trash since {output.stamp(item.removed)} UTC: {item.reason})"
        )
    except (InvalidInputError, NotFoundError) as error:  # Also one that the token does not reach.
        return f"{ref} ({error})"


def _run_of(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.project}/{checkpoint.run}"


@app.command(rich_help_panel="Look")
def attachments(
    context: typer.Context, target: output.AnyTarget = None, as_json: Json = False
) -> None:
    """List the files and samples that are stored with runs. `rm` takes their references."""
    found = output.registry(context).attachments(target)
    columns = ["NAME", ">STEP", ">SIZE", ">ATTACHED", "REFERENCE"]
    output.listing(found, as_json, columns, _attachment_row, empty="Nothing is attached.")


def _attachment_row(each: Attachment) -> list[output.Cell]:
    reference = each.ref.removeprefix("default/")
    return [each.name, each.step, format_size(each.size), output.ago(each.created), reference]


def _change_row(change: TensorChange) -> list[output.Cell]:
    shapes = dict.fromkeys(shape(s) for s in (change.before, change.after) if s is not None)
    figures = (change.distance, change.relative, change.largest)
    return [
        change.name,
        change.change + (f", {change.nonfinite:,} not finite" if change.nonfinite else ""),
        " → ".join(shapes),
        *(None if figure is None else f"{figure:.3g}" for figure in figures),
    ]


@app.command(rich_help_panel="Look")
def diff(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help="A reference.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    key: Annotated[str | None, typer.Option(help="The entry that holds the weights.")] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Compare every model, and not only the main one.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show how the weights and the config differ between two checkpoints."""
    found = output.registry(context).diff(a, b, key=key, whole=whole)
    if as_json:
        output.print_json(found)
        return
    moved = [change for change in found.tensors if change.change != "same"]
    total = output.count(len(found.tensors), "tensor")
    say(f"{found.a} → {found.b}: {len(moved):,} of {total} differ", "bold")
    if shown := [change for change in found.tensors if change.change != "same" or change.nonfinite]:
        columns = ["TENSOR", "CHANGE", "SHAPE", ">DISTANCE", ">RELATIVE", ">LARGEST"]
        output.table(columns, map(_change_row, sorted(shown, key=lambda each: not each.nonfinite)))
    if found.left_out:
        more = "" if whole else "; --whole compares all but an optimizer's"
        say(f"Not compared: {output.count(found.left_out, 'other tensor')}{more}.", "dim")
    if found.config:
        say()
        rows = ([name, repr(old), repr(new)] for name, (old, new) in found.config.items())
        output.table(["CONFIG", "A", "B"], rows)


@app.command(rich_help_panel="Look")
def du(context: typer.Context, as_json: Json = False) -> None:
    """Show the space that each project and run takes."""
    whole, *parts = output.registry(context).usage()
    if as_json:
        output.print_json([whole, *parts])
        return
    output.table(
        ["", ">CHECKPOINTS", ">LOGICAL", ">STORED", ">UNIQUE", ">TRASH"],
        (
            [
                f"  {each.run}" if each.run else f"{each.project}/" if each.project else "total",
                each.checkpoints,
                *map(format_size, (each.logical, each.stored, each.unique, each.trash)),
            ]
            for each in (*parts, whole)
        ),
    )
    if whole.debris:
        output.warn(
            f"Killed writers left {format_size(whole.debris)} more, which `tensorkeep gc` frees."
        )
