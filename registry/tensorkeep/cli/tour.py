"""What `tensorkeep demo` prints as it goes."""

from typing import TYPE_CHECKING

from tensorkeep.cli import output
from tensorkeep.cli.output import say, size

if TYPE_CHECKING:
    from tensorkeep.api.registry import Registry

MODEL = "digits"


def tour(registry: "Registry") -> None:
    say(f"Training a small CNN on handwritten digits, into {registry.url}", "bold")
    with output.progress("Loading torch"):
        from tensorkeep.demo.story import INTERRUPTED_AT, Story

    story = Story(registry, output.progress)

    def report(result: tuple[str, str], note: str) -> str:
        say(f"  {result[0]:<20} {result[1]:<29} {note}")
        return result[0]

    report(story.train("baseline"), "lr 2e-3")
    wide = "model.channels=[48, 96]", "seed=1"
    run = report(story.train("wide", *wide, interrupt_at=INTERRUPTED_AT), "interrupted")
    resumed_at = registry.get(run).step
    report(story.train(run, *wide, resume=True), f"resumed from step {resumed_at}")
    source = story.best()
    shape = f"model.channels={registry.config(source).model.channels}"
    head_only = shape, "model.frozen=true", "optimizer.lr=5e-4", "training.epochs=6"
    report(story.train("head-only", *head_only, start_from=source.ref), "frozen backbone")

    with output.progress("Compacting"):
        registry.compact()
    stored, trash = story.stored()
    best = story.best()
    with output.progress("Evaluating"):
        accuracy = story.evaluate(best)
    say(f"\nHeld-out accuracy: {accuracy:.1%}", "bold green")
    say(f"  {best} has the lowest val_loss. It was saved from DataParallel,")
    say("  and loaded into a bare model.")
    if registry.mlflow_uri:
        with output.progress("Registering it in MLflow"):
            version = registry.promote(best, MODEL, alias="champion")
        say(f"  MLflow has it as models:/{MODEL}@champion (version {version.version}).")

    for name in story.runs:
        say(f"\nKept of {name}", "bold")
        kept = registry.explain(name).kept
        output.checkpoints(((each.checkpoint, each.reasons) for each in kept), metrics=1)

    files = sum(story.file_sizes)
    say(f"\nBytes saved: {size(files - stored - trash)}", "bold green")
    say(f"  {len(story.file_sizes)} torch.save files would take {size(files)}.")
    say(f"  The registry holds {size(stored)} for these runs, and {size(trash)} in the trash.\n")
