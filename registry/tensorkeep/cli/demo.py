"""`tensorkeep demo`: runs the demo's scenario, and tells what happens as it goes."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.output import say
from tensorkeep.cli.ui import ui
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry

app = typer.Typer()
MODEL = "digits"


@app.command(rich_help_panel="Start")
def demo(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The dashboard's port.")] = 8501,
) -> None:
    """Train on handwritten digits, and show what the registry made of it."""
    registry = output.registry(context)
    _tour(registry)
    if sys.stdout.isatty():
        ui(context, port)
    else:
        where = f" --url {shlex.quote(registry.url)}" if context.obj else ""
        on_path = os.path.dirname(sys.argv[0]) in os.get_exec_path()  # noqa: PTH120
        command = "tensorkeep" if on_path else f"{shlex.quote(sys.executable)} -m tensorkeep"
        say(f"See it in the dashboard with: {command}{where} ui")


def _tour(registry: "Registry") -> None:
    say(f"Training a small CNN on handwritten digits, into {registry.url}", "bold")
    with output.progress("Loading torch"):
        from tensorkeep.demo.scenario import INTERRUPTED_AT, Scenario

    scenario = Scenario(registry, output.progress)

    def report(result: tuple[str, str], note: str) -> str:
        say(f"  {result[0]:<20} {result[1]:<29} {note}")
        return result[0]

    report(scenario.train("baseline"), "lr 2e-3")
    wide = "model.channels=[48, 96]", "seed=1"
    run = report(scenario.train("wide", *wide, interrupt_at=INTERRUPTED_AT), "interrupted")
    resumed_at = registry.get(run).step
    report(scenario.train(run, *wide, resume=True), f"resumed from step {resumed_at}")
    source = scenario.best()
    shape = f"model.channels={registry.config(source).model.channels}"
    head_only = shape, "model.frozen=true", "optimizer.lr=5e-4", "training.epochs=6"
    report(scenario.train("head-only", *head_only, start_from=source.ref), "frozen backbone")

    with output.progress("Compacting"):
        registry.compact()
    stored, trash = scenario.stored()
    best = scenario.best()
    with output.progress("Evaluating"):
        accuracy = scenario.evaluate(best)
    say(f"\nHeld-out accuracy: {accuracy:.1%}", "bold green")
    say(f"  {best} has the lowest val_loss. It was saved from DataParallel,")
    say("  and loaded into a bare model.")
    if registry.mlflow_uri:
        with output.progress("Registering it in MLflow"):
            version = registry.promote(best, MODEL, alias="champion")
        say(f"  MLflow has it as models:/{MODEL}@champion (version {version.version}).")

    for name in scenario.runs:
        say(f"\nKept of {name}", "bold")
        kept = registry.explain(name).kept
        output.checkpoints(((each.checkpoint, each.reasons) for each in kept), metrics=1)

    files = sum(scenario.file_sizes)
    say(f"\nBytes saved: {format_size(files - stored - trash)}", "bold green")
    say(f"  {len(scenario.file_sizes)} torch.save files would take {format_size(files)}.")
    say(
        f"  The registry holds {format_size(stored)} for these runs, "
        f"and {format_size(trash)} in the trash.\n"
    )
