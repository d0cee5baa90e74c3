"""Commands that show what a registry holds."""

from typing import Annotated, Any

import typer
from rich.text import Text

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, Reference, say, size
from tensorkeep.records import Checkpoint, TensorChange

app = typer.Typer()
_STATUS = {"running": "green", "failed": "red", "lost": "yellow"}
_FIRST_TENSORS = 12


@app.command(rich_help_panel="Look")
def runs(
    context: typer.Context,
    project: Annotated[str | None, typer.Option(help="Only this project's.")] = None,
    as_json: Json = False,
) -> None:
    """List the runs, oldest first."""
    found = output.registry(context).runs(project)
    if as_json:
        output.print_json(found)
    elif not found:
        say(
            "No runs yet. `Registry.start_run`, `tensorkeep import` or `tensorkeep demo` adds some."
        )
    else:
        output.table(
            ["RUN", "STATUS", ">STEP", ">SAVED", ">SIZE", ">UPDATED", "METRICS"],
            (
                [
                    run.ref.removeprefix("default/"),
                    Text(run.status, _STATUS.get(run.status, "")),
                    run.last_step,
                    run.checkpoints,
                    size(run.size),
                    output.ago(run.updated),
                    output.numbers(run.metrics, 3),
                ]
                for run in found
            ),
        )


def _with(checkpoint: Checkpoint, **more: Any) -> dict[str, Any]:
    return vars(checkpoint) | more


@app.command(rich_help_panel="Look")
def ls(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="As [project/]name.")],
    as_json: Json = False,
) -> None:
    """List a run's checkpoints, and why each is kept."""
    registry = output.registry(context)
    saved, plan = registry.checkpoints(run), registry.explain(run)
    reasons = {each.checkpoint.id: list(each.reasons) for each in plan.kept}
    for fate, decisions in (("to be removed", plan.removed), ("to be slimmed", plan.slimmed)):
        for each in decisions:
            reasons.setdefault(each.checkpoint.id, []).append(f"{fate}: {each.reasons[0]}")
    if as_json:
        output.print_json([_with(each, reasons=reasons.get(each.id, [])) for each in saved])
    elif not saved:
        say(f"{run} has no checkpoints.")
    else:
        output.checkpoints((each, reasons.get(each.id, ())) for each in saved)
    for warning in plan.warnings:
        output.warn(warning)


@app.command(rich_help_panel="Look")
def show(
    context: typer.Context,
    ref: Reference,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    as_json: Json = False,
) -> None:
    """Show one checkpoint: its metrics, its config and its tensors."""
    from tensorkeep import configs

    registry = output.registry(context)
    checkpoint = registry.get(ref)
    tensors, evaluations = registry.tensors(checkpoint), registry.evaluations(checkpoint)
    config = configs.redacted(configs.plain(registry.config(checkpoint)))
    if as_json:
        output.print_json(
            _with(checkpoint, config=config, tensors=tensors, evaluations=evaluations)
        )
        return
    flags = [flag for flag in ("pinned", "slimmed", "trashed") if getattr(checkpoint, flag)]
    say(str(checkpoint) + (f" ({', '.join(flags)})" if flags else ""), "bold")
    say(f"  reference  {checkpoint.ref}")
    say(f"  saved      {output.stamp(checkpoint.created)} UTC")
    say(f"  size       {size(checkpoint.size)} in {output.count(len(tensors), 'tensor')}")
    say(f"  metrics    {output.numbers(checkpoint.metrics) or 'none'}")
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
            ([t.name, t.normalized, t.dtype, _shape(t.shape), size(t.size)] for t in shown),
        )
    if len(shown) < len(tensors):
        say(f"and {len(tensors) - len(shown):,} more; --all lists them.", "dim")


def _shape(shape: tuple[int, ...] | None) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "scalar"


def _change_row(change: TensorChange) -> list[output.Cell]:
    shapes = dict.fromkeys(_shape(s) for s in (change.before, change.after) if s is not None)
    figures = (change.distance, change.relative, change.largest)
    return [
        change.name,
        change.change,
        " → ".join(shapes),
        *(None if figure is None else f"{figure:.3g}" for figure in figures),
    ]


@app.command(rich_help_panel="Look")
def diff(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help="A reference.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    key: Annotated[str | None, typer.Option(help="The entry that holds the weights.")] = None,
    as_json: Json = False,
) -> None:
    """Show how the weights and the config differ between two checkpoints."""
    found = output.registry(context).diff(a, b, key=key)
    if as_json:
        output.print_json(found)
        return
    moved = [change for change in found.tensors if change.change != "same"]
    total = output.count(len(found.tensors), "tensor")
    say(f"{found.a} → {found.b}: {len(moved):,} of {total} differ", "bold")
    if moved:
        columns = ["TENSOR", "CHANGE", "SHAPE", ">DISTANCE", ">RELATIVE", ">LARGEST"]
        output.table(columns, map(_change_row, moved))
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
                *map(size, (each.logical, each.stored, each.unique, each.trash)),
            ]
            for each in (*parts, whole)
        ),
    )
