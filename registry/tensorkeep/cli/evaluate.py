"""`tensorkeep eval`: score one checkpoint, or each of a run's as it appears."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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


@app.command("eval", rich_help_panel="Evaluate")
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
    label: Annotated[str, typer.Option(metavar="FIELD", help="The true classes.")] = "label",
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
    amp: Annotated[bool, typer.Option("--amp", help="Use mixed precision.")] = False,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Samples at a time.")] = 64,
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
    from tensorkeep.evaluate.watcher import CLASSIFIER, results, watching

    if (data is None) == (fn is None):
        raise InvalidInputError("Give either --data, to score a classifier, or --fn.")
    watch = watch or until_finished
    if watch and "@" in ref:
        raise InvalidInputError(f"--watch takes a run, not the checkpoint {ref}. Drop the '@…'.")
    backend, name = output.backend(context), fn or CLASSIFIER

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
        from tensorkeep.evaluate.classifier import Classification
        from tensorkeep.evaluate.evaluator import set_up

        scoring = Classification(data, input, label, batch_size, amp) if data else name
        with _quiet(as_json):
            evaluator = set_up(backend, run, model, scoring, device, key, amp)

        def score(ref: str) -> "Scored":
            # No bar for --fn, because the user's function may draw its own.
            bar = output.progress(f"Scoring on {evaluator.device}") if data else nullcontext(None)
            with bar as progress, _quiet(as_json), advice_for_commands():
                return score_fairly(evaluator, ref, progress) if watch else evaluator(ref, progress)

        if watch:
            _follow(backend, run, results(backend, run, name, score, until_finished), as_json)
        else:
            _show(score(checkpoint.ref), as_json, matrix=True)


def _quiet(as_json: bool) -> AbstractContextManager[object]:
    """Send what the user's code prints to stderr, where it would otherwise spoil the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def _follow(backend: "Backend", run: Target, results: Iterator["Scored"], as_json: bool) -> None:
    """Print a watcher's results as they come, and a summary when its run has ended."""
    output.warn(f"Watching {run}.", "dim")
    failed, followed = [], Followed(backend.runs, run)
    for result in results:
        _show(result, as_json, matrix=False)
        sys.stdout.flush()
        failed.append(bool(result.error))
    run = followed.look()
    tail = f"; {sum(failed):,} failed." if any(failed) else "."
    scored = output.count(failed.count(False), "checkpoint")
    output.warn(f"{run} has ended. This watcher scored {scored}{tail}", "dim")
    if backend.runs.find(run)[0].status == "interrupted":
        output.warn("It was interrupted. With --until-finished, a watcher waits for it to resume.")
    if any(failed):
        output.warn(f"No watcher tries those again; `tensorkeep eval {run}@STEP …` does.", "dim")
        raise typer.Exit(1)


def _show(result: "Scored", as_json: bool, *, matrix: bool) -> None:
    if as_json:
        output.print_json(result)
    elif result.error:
        named = str(result.checkpoint) in result.error
        output.warn(f"Failed{'' if named else f' on {result.checkpoint}'}: {result.error}", "red")
    else:
        output.say(f"{result.checkpoint}  {output.numbers(result.metrics)}")
        if matrix and result.details.get("confusion"):
            output.say()
            _confusion(result.details["labels"], result.details["confusion"])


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
