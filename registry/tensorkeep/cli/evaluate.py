"""`eval`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.move import Key, advice_for_commands
from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import Target, parse_run

if TYPE_CHECKING:
    from tensorkeep.evaluate.watching import Result

app = typer.Typer()
_FUNCTION = "PKG.MOD:FUNCTION"
_CLASSES_SHOWN = 12


@app.command("eval", rich_help_panel="Evaluate")
def evaluate(
    context: typer.Context,
    ref: output.Reference,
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
    key: Key = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Score each checkpoint of a run, until the run ends.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Score a checkpoint, and record the results on it."""
    from tensorkeep.evaluate.watching import CLASSIFIER, results, watching

    if (data is None) == (fn is None):
        raise InvalidInputError("Give either --data, to score a classifier, or --fn.")
    if watch and "@" in ref:
        raise InvalidInputError(f"--watch takes a run, not the checkpoint {ref}. Drop the '@…'.")
    registry = output.registry(context)
    source, name = registry._source, fn or CLASSIFIER

    with ExitStack() as stack:
        # Before torch is imported, which takes long enough for a training to prune.
        if watch:
            run = parse_run(ref)
            stack.enter_context(watching(source, run, name))
        else:
            checkpoint = stack.enter_context(registry.lease(ref))
            run = Target(checkpoint.project, checkpoint.run)

        from tensorkeep.evaluate import plugins
        from tensorkeep.evaluate.classifier import Classification
        from tensorkeep.evaluate.job import Function, Job, Scorer, signature_of
        from tensorkeep.weights.devices import pick_device

        chosen = pick_device(device)
        scorer: Scorer
        with _quiet(json):
            build = partial(plugins.built, plugins.find(model))
            if data is None:
                scorer = Function(plugins.find(name), amp)
            else:
                scorer = Classification(data, input, label, batch_size, amp)
                scorer.check(signature_of(source, run))
        job = Job(source, build, scorer, chosen, name, key)

        def score(ref: str) -> "Result":
            # The user's own function may draw a bar of its own.
            bar = output.progress(f"Scoring on {chosen}") if data else nullcontext(None)
            with bar as progress, _quiet(json), advice_for_commands():
                return job(ref, progress)

        if watch:
            _follow(run, results(source, run, name, score), json)
        else:
            _show(score(checkpoint.ref), json, matrix=True)


@contextmanager
def _quiet(json: bool) -> Iterator[None]:
    """What the user's code prints must not get into the JSON."""
    with redirect_stdout(sys.stderr) if json else nullcontext():
        yield


def _follow(run: Target, results: Iterator["Result"], json: bool) -> None:
    output.warn(f"Watching {run}.", "dim")
    failed = []
    for result in results:
        _show(result, json, matrix=False)
        sys.stdout.flush()
        failed.append(bool(result.error))
    tail = f"; {sum(failed):,} failed." if any(failed) else "."
    scored = output.count(failed.count(False), "checkpoint")
    output.warn(f"{run} has ended. This watcher scored {scored}{tail}", "dim")
    if any(failed):
        output.warn(f"No watcher tries those again; `tensorkeep eval {run}@STEP …` does.", "dim")
        raise typer.Exit(1)


def _show(result: "Result", json: bool, *, matrix: bool) -> None:
    if json:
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
