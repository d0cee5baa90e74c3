"""`tensorkeep eval`: score one checkpoint, or each of a run's as it appears."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from tensorkeep.backend.names import Followed
from tensorkeep.cli import output
from tensorkeep.errors import InvalidInputError, advice_for_commands
from tensorkeep.refs import Target, parse_run

if TYPE_CHECKING:
    from tensorkeep.backend.interface import Backend
    from tensorkeep.evaluate.watcher import Scored

app = typer.Typer()
_FUNCTION = "PKG.MOD:FUNCTION"
_CLASSES_SHOWN = 12


class _Precision(StrEnum):
    """Not a Literal, which Typer reads only from 0.19."""

    AUTO = "auto"
    FLOAT16 = "float16"
    FP16 = "fp16"
    BFLOAT16 = "bfloat16"
    BF16 = "bf16"


class _Command(TyperCommand):
    """Lets `--amp` stand without a dtype, for which Typer has no setting."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The word after --amp is its dtype only if that word is not needed as REF.
        bare = ["--amp=auto" if each == "--amp" else each for each in args]
        _, left_over, _ = self.make_parser(ctx).parse_args([*bare])
        return super().parse_args(ctx, args if left_over else bare)


@app.command("eval", cls=_Command, rich_help_panel="Evaluate")
def evaluate(
    context: typer.Context,
    ref: output.RefArgument,
    model: Annotated[
        str,
        typer.Option(
            metavar=_FUNCTION,
            help="Builds the model. It is given the run's config if it takes an argument.",
        ),
    ],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An HDF5 file of labelled samples.")
    ] = None,
    input: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="The images. By default the signature's, else 'image'."),
    ] = None,
    label: Annotated[
        str, typer.Option(metavar="FIELD", help="The true classes or masks.")
    ] = "label",
    fn: Annotated[
        str | None,
        typer.Option(
            metavar=_FUNCTION,
            help="In place of --data: is given the model and the device, and returns metrics.",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
    amp: Annotated[
        _Precision | None,
        typer.Option(
            metavar="[DTYPE]",
            help="Use mixed precision: float16 or bfloat16. Alone, bfloat16 where it suits.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Samples at a time. By default 64, or fewer for large masks."
        ),
    ] = None,
    key: output.Key = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Score each checkpoint of a run, until the run ends.")
    ] = False,
    until_finished: Annotated[
        bool,
        typer.Option(
            "--until-finished",
            help="Like --watch, but wait for a run that was interrupted, failed or lost to resume.",
        ),
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Score a checkpoint, and record the results on it."""
    from tensorkeep.backend.leases import leased
    from tensorkeep.backend.reads import with_key
    from tensorkeep.evaluate.watcher import BUILT_IN, results, watching

    if (data is None) == (fn is None):
        raise InvalidInputError("Give either --data, to score against classes or masks, or --fn.")
    watch = watch or until_finished
    if watch and "@" in ref:
        raise InvalidInputError(f"--watch takes a run, not the checkpoint {ref}. Drop the '@…'.")
    backend, name = output.backend(context), fn or BUILT_IN

    with ExitStack() as stack:
        # Protect the checkpoints first: a run could prune them while torch is being imported.
        if watch:
            run = parse_run(ref)
            stack.enter_context(watching(backend, run, name))
        else:
            ref, key = with_key(backend, ref, key)
            checkpoint = stack.enter_context(leased(backend.holds, ref))
            run = Target(checkpoint.project, checkpoint.run)

        from tensorkeep.evaluate.blame import score_fairly
        from tensorkeep.evaluate.evaluator import data_scorer, set_up

        scoring = data_scorer(data, input, label, batch_size, amp or False) if data else name
        with _quiet(as_json):
            evaluator = set_up(backend, run, model, scoring, device, key, amp or False)

        def score(ref: str) -> "Scored":
            # No bar for --fn, because the user's function may draw its own.
            bar = output.progress(f"Scoring on {evaluator.device}") if data else nullcontext(None)
            with bar as progress, _quiet(as_json), advice_for_commands():
                return score_fairly(evaluator, ref, progress) if watch else evaluator(ref, progress)

        if watch:
            _follow(backend, run, results(backend, run, name, score, until_finished), as_json)
        else:
            _show(score(checkpoint.ref), as_json, by_class=True)


def _quiet(as_json: bool) -> AbstractContextManager[object]:
    """Send what the user's code prints to stderr, where it would otherwise spoil the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def _follow(backend: "Backend", run: Target, results: Iterator["Scored"], as_json: bool) -> None:
    """Print a watcher's results as they come, and a summary when its run has ended."""
    output.warn(f"Watching {run}.", "dim")
    failed, followed = [], Followed(backend.runs, run)
    for result in results:
        _show(result, as_json, by_class=False)
        sys.stdout.flush()
        failed.append(bool(result.error))
        if result.details.get("attachment") and failed.count(False) == 1:
            _mention_samples_last(backend, followed.look())
    run = followed.look()
    tail = f"; {sum(failed):,} failed." if any(failed) else "."
    scored = output.count(failed.count(False), "checkpoint")
    output.warn(f"{run} has ended. This watcher scored {scored}{tail}", "dim")
    if backend.runs.find(run)[0].status == "interrupted":
        output.warn("It was interrupted. With --until-finished, a watcher waits for it to resume.")
    if any(failed):
        output.warn(f"No watcher tries those again; `tensorkeep eval {run}@STEP …` does.", "dim")
        raise typer.Exit(1)


def _mention_samples_last(backend: "Backend", run: Target) -> None:
    """Someone who prunes checkpoints does not expect their pictures to pile up."""
    policies = backend.retention.policies(run)
    rules = policies.get(str(run)) or policies.get(f"{run.project}/")
    if rules and "samples_last" not in rules:
        output.warn(
            "The pictures of each checkpoint's worst samples outlive it. To prune them too, add"
            " samples_last=1 to the run's policy."
        )


def _show(result: "Scored", as_json: bool, *, by_class: bool) -> None:
    if as_json:
        output.print_json(result)
    elif result.error:
        named = str(result.checkpoint) in result.error
        output.warn(f"Failed{'' if named else f' on {result.checkpoint}'}: {result.error}", "red")
    else:
        details = result.details
        # A segmentation's two means come first, and its figures by class are for the table.
        metrics = dict([*result.metrics.items()][: 2 if "dice" in details else None])
        output.say(f"{result.checkpoint}  {output.numbers(metrics)}")
        if by_class and details.get("confusion"):
            output.say()
            _confusion(details["labels"], details["confusion"])
        elif by_class and "dice" in details:
            output.say()
            _overlaps(details)


def _overlaps(details: dict[str, Any]) -> None:
    """Print each foreground class's Dice and IoU, and what did not count."""
    _, *classes = zip(*(details[key] for key in ("labels", "samples", "dice", "iou")), strict=True)
    rows = (
        [name, f"{count:,}", *(f"{value:.4f}" if count else "·" for value in values)]
        for name, count, *values in classes
    )
    output.table(["class", ">samples", ">Dice", ">IoU"], rows)
    output.say()
    if empty := details["empty_samples"]:
        output.say(f"Left out: {output.count(empty, 'sample')} with no true foreground.", "dim")
    if ignored := details["ignored_pixels"]:
        output.say(f"Left out: {output.count(ignored, 'pixel')} of 255, -1 or -100.", "dim")
    worst = (f"{each['index']} (Dice {each['dice']:.3f})" for each in details["worst_cases"][:3])
    output.say(f"Worst samples: {', '.join(worst)}.", "dim")


def _confusion(labels: list[str], counts: list[list[int]]) -> None:
    """Print the confusion matrix, or only the commonest mistakes if there are many classes."""
    if len(labels) <= _CLASSES_SHOWN:
        rows = ([name, *(n or "·" for n in row)] for name, row in zip(labels, counts, strict=True))
        output.table(["true \\ predicted", *(f">{output.printable(n)}" for n in labels)], rows)
        return
    mistakes = [
        (n, i, j) for i, row in enumerate(counts) for j, n in enumerate(row) if n and i != j
    ]
    if worst := sorted(mistakes, key=lambda mistake: -mistake[0])[:_CLASSES_SHOWN]:
        output.table(
            ["true", "mistaken for", ">samples"], ([labels[i], labels[j], n] for n, i, j in worst)
        )
