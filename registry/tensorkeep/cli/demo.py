"""`tensorkeep demo`: runs the demo's scenario, and tells what happens as it goes."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.output import say
from tensorkeep.cli.ui import ui
from tensorkeep.installed import FULL, needed_for
from tensorkeep.units import format_size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry
    from tensorkeep.demo.scenario import Scenario
    from tensorkeep.records import RunInfo

app = typer.Typer()
MODEL = "digits"
_RATES, _INTERRUPTED = ("0.0003", "0.001", "0.003", "0.01"), "0.003"


@app.command(rich_help_panel="Start")
def demo(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The dashboard's port.")] = 8501,
) -> None:
    """Run a small sweep on handwritten digits, and show what the registry made of it."""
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
    with needed_for("The demo", FULL), output.progress("Loading torch"):
        from tensorkeep.demo.scenario import Scenario, unused_project

    scenario = Scenario(registry, unused_project(registry), output.progress)
    _sweep(scenario)
    winner = _keep_the_best(scenario)
    _fine_tune(scenario)
    _choose(scenario, winner)

    say("\nWhat is kept, and why", "bold")
    kept = registry.explain(f"{scenario.project}/").kept
    output.table(
        ["RUN", ">STEP", "WHY"],
        ((each.checkpoint.run, each.checkpoint.step, "; ".join(each.reasons)) for each in kept),
    )

    with output.progress("Compacting"):
        registry.compact()
    files, (stored, trash) = sum(scenario.file_sizes), scenario.stored()
    say(f"\nBytes saved: {format_size(files - stored - trash)}", "bold green")
    say(f"  {len(scenario.file_sizes)} torch.save files would take {format_size(files)}.")
    say(
        f"  The registry holds {format_size(stored)} for these runs, "
        f"and {format_size(trash)} in the trash.\n"
    )


def _report(run: str, statistics: str, note: str = "") -> None:
    say(f"  {run:<10} {statistics:<29} {note}".rstrip())


def _sweep(scenario: "Scenario") -> None:
    say(f"\nA sweep of the learning rate, in the project {scenario.project}", "bold")
    for rate in _RATES:
        name, setting, note = f"lr-{rate}", f"optimizer.lr={rate}", ""
        if rate == _INTERRUPTED:
            _report(name, scenario.train(name, setting, interrupt_at=130), "interrupted")
            note = f"resumed from step {scenario.registry.get(f'{scenario.project}/{name}').step}"
        _report(name, scenario.train(name, setting), note)


def _keep_the_best(scenario: "Scenario") -> "RunInfo":
    """Returns the winner."""
    from tensorkeep.demo.scenario import RANKING

    ranked = scenario.registry.runs(scenario.project, sort=RANKING)
    with output.progress("Pruning"):
        removed = scenario.keep_best_runs(2).removed

    def fate(run: "RunInfo") -> str:
        lost = [each for each in removed if each.checkpoint.run == run.name]
        if lost:
            return f"{len(lost)} to the trash: {lost[0].reasons[0]}"
        return f"{run.checkpoints} kept"

    say(f"\nRanked by {RANKING}, and pruned with best_runs=2", "bold")
    output.table(
        ["RUN", ">VAL_LOSS", "CHECKPOINTS"],
        ((run.name, f"{run.score:.4f}", fate(run)) for run in ranked),
    )
    return ranked[0]


def _fine_tune(scenario: "Scenario") -> None:
    say("\nA fine-tune of the best checkpoint, with its backbone frozen", "bold")
    settings = "model.frozen=true", "optimizer.lr=5e-4", "training.epochs=2"
    statistics = scenario.train("head-only", *settings, start_from=scenario.best().ref)
    tuned = scenario.registry.get(f"{scenario.project}/head-only")
    parent = scenario.registry.get(tuned.parents[0])
    _report("head-only", statistics, f"parent {parent.run}@{parent.step}")


def _choose(scenario: "Scenario", winner: "RunInfo") -> None:
    registry, single = scenario.registry, scenario.best()
    with output.progress("Averaging and evaluating"):
        mean = scenario.average(winner, last=3)
        # Chosen before the held-out digits are seen, so that their accuracy is a fair estimate.
        chosen = scenario.best()
        rows = []
        for what, each in (
            (f"best single: {single.run}@{single.step}", single),
            (f"average of the last {len(mean.parents)} of {winner.name}", mean),
        ):
            accuracy = scenario.evaluate(each, attach=each.id == chosen.id)
            rows.append((what, f"{each.metrics['val_loss']:.4f}", f"{accuracy:.1%}"))
    say("\nSaved from DataParallel, and scored in a bare model", "bold")
    output.table(["CHECKPOINT", ">VAL_LOSS", ">HELD-OUT ACCURACY"], rows)
    say(f"\nChosen by val_loss: {chosen}", "bold green")
    if registry.mlflow_uri:
        with output.progress("Registering it in MLflow"):
            version = registry.promote(chosen, MODEL, alias="champion")
        say(f"  MLflow has it as models:/{MODEL}@champion (version {version.version}).")
