"""Commands that decide what stays: policies, pruning, pins and the trash."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from tensorkeep.cli import output
from tensorkeep.cli.output import Json, Reference, count, say, size
from tensorkeep.records import Plan
from tensorkeep.retention.policy import Keep

app = typer.Typer()
policy = typer.Typer(help="Set, show or clear retention policies.", no_args_is_help=True)
app.add_typer(policy, name="policy", rich_help_panel="Retain")

_TARGET = "A run, or project/ for a whole project."
Target = Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)]
AnyTarget = Annotated[
    str | None, typer.Argument(metavar="[TARGET]", help=f"{_TARGET} By default, all.")
]


def _rule(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Policy")


File = Annotated[Path | None, _rule("A YAML file with these names as keys.", "FILE")]
Last = Annotated[int | None, _rule("Keep the last N saved.")]
Best = Annotated[list[str] | None, _rule("Keep the best, as in val_loss:min. May repeat.", "RULE")]
Top = Annotated[int | None, _rule("How many of the best to keep for each metric.")]
Every = Annotated[int | None, _rule("Keep the first in each span of N steps.")]
Within = Annotated[str | None, _rule("Keep all within this long of the newest, as in 2d.", "TIME")]
Daily = Annotated[int | None, _rule("Keep the newest of each of the last N days.")]
Weekly = Annotated[int | None, _rule("Keep the newest of each of the last N weeks.")]
OptimizerLast = Annotated[int | None, _rule("Keep optimizer state only in the last N.")]
Idle = Annotated[str | None, _rule("After this long with no write, keep only the best.", "TIME")]
MaxBytes = Annotated[str | None, _rule("Remove the oldest until it fits, as in 200GB.", "SIZE")]


def _keep(context: typer.Context) -> Keep | None:
    """The policy that the command's options spell; flags win over the file."""
    from tensorkeep.api.policy_files import read_policy

    given = {field.name: context.params[field.name] for field in fields(Keep)}
    flags = {name: value for name, value in given.items() if value not in (None, (), [])}
    if path := context.params["file"]:
        return read_policy(Path(path), flags)
    return Keep(**flags) if flags else None


def _outcome(plan: Plan) -> str:
    slimmed = f" and slim {len(plan.slimmed):,}" if plan.slimmed else ""
    removed = count(len(plan.removed), "checkpoint")
    return f"remove {removed}{slimmed}, freeing {size(plan.bytes_freed)}"


@policy.command("set")
def set_policy(
    context: typer.Context,
    target: Target,
    file: File = None,
    last: Last = None,
    best: Best = None,
    top: Top = None,
    every: Every = None,
    within: Within = None,
    daily: Daily = None,
    weekly: Weekly = None,
    optimizer_last: OptimizerLast = None,
    idle: Idle = None,
    max_bytes: MaxBytes = None,
) -> None:
    """Store a policy. It takes effect at the next save, prune or scheduled pass."""
    registry, keep = output.registry(context), _keep(context) or Keep()
    registry.set_policy(target, keep)
    say(f"{target} now follows {keep!r}.")
    if not target.endswith("/") or registry.runs(target):
        plan = registry.explain(target)
        for warning in plan.warnings:
            output.warn(warning)
        if plan.removed or plan.slimmed:
            say(f"The next pruning will {_outcome(plan)}.")
            say(f"To see which: tensorkeep prune {shlex.quote(target)} --dry-run")


@policy.command("show")
def show_policy(context: typer.Context, target: AnyTarget = None, as_json: Json = False) -> None:
    """Show the policies that bear on a target. A run's own comes before its project's."""
    registry = output.registry(context)
    found = registry.policies(target)
    if as_json:
        output.print_json({name: keep.to_dict() for name, keep in found.items()})
    elif found:
        output.table(["TARGET", "POLICY"], ([name, repr(keep)] for name, keep in found.items()))
    else:
        say("No policy, so everything is kept.")
    if off := registry.status().retention_off:
        output.warn(
            f"Retention is off for {count(len(off), 'run')} since a rebuild. "
            "Setting a policy turns it on for that run or project."
        )


@policy.command("clear")
def clear_policy(context: typer.Context, target: Target) -> None:
    """Take a policy away. A run then follows its project's, if there is one."""
    output.registry(context).set_policy(target, None)
    say(f"{target} has no policy of its own now.")


@app.command(rich_help_panel="Retain")
def prune(
    context: typer.Context,
    target: AnyTarget = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan; change nothing.")
    ] = False,
    file: File = None,
    last: Last = None,
    best: Best = None,
    top: Top = None,
    every: Every = None,
    within: Within = None,
    daily: Daily = None,
    weekly: Weekly = None,
    optimizer_last: OptimizerLast = None,
    idle: Idle = None,
    max_bytes: MaxBytes = None,
    as_json: Json = False,
) -> None:
    """Apply the stored policies, or one given here for this once. Removals go to the trash."""
    with output.progress("Planning" if dry_run else "Pruning"):
        plan = output.registry(context).prune(target, keep=_keep(context), dry_run=dry_run)
    if as_json:
        output.print_json(plan)
        return
    _print_plan(plan)
    if not plan.removed and not plan.slimmed:
        say("Nothing to remove.")
    elif dry_run:
        say(f"This would {_outcome(plan)}. Nothing was changed.")
    else:
        say(
            f"Removed {count(len(plan.removed), 'checkpoint')} and slimmed {len(plan.slimmed):,}. "
            "For 24 hours `tensorkeep undelete` undoes that; "
            f"then {size(plan.bytes_freed)} is freed."
        )


def _print_plan(plan: Plan) -> None:
    slimmed = {each.checkpoint.id: each.reasons for each in plan.slimmed}
    fates = [(d.checkpoint, Text("remove", "red"), d.reasons) for d in plan.removed]
    for each in plan.kept:
        more = slimmed.get(each.checkpoint.id, ())
        fate = Text("slim", "yellow") if more else Text("keep", "green")
        fates.append((each.checkpoint, fate, each.reasons + more))
    fates.sort(key=lambda row: (row[0].project, row[0].run, row[0].created))
    if fates:
        rows = ((output.name(c), fate, size(c.size), "; ".join(why)) for c, fate, why in fates)
        output.table(["CHECKPOINT", "FATE", ">SIZE", "WHY"], rows)
        say()
    for warning in plan.warnings:
        output.warn(warning)


@app.command(rich_help_panel="Retain")
def pin(context: typer.Context, ref: Reference) -> None:
    """Keep a checkpoint whatever the policy says."""
    say(f"Pinned {output.registry(context).pin(ref)}.")


@app.command(rich_help_panel="Retain")
def unpin(context: typer.Context, ref: Reference) -> None:
    """Leave a checkpoint to the policy again."""
    say(f"Unpinned {output.registry(context).unpin(ref)}.")


@app.command(rich_help_panel="Retain")
def rm(context: typer.Context, ref: Reference) -> None:
    """Move a checkpoint to the trash, where it stays for 24 hours."""
    removed = output.registry(context).remove(ref)
    undo = f"tensorkeep undelete {shlex.quote(output.name(removed))}"
    say(f"{removed} is in the trash. To undo: {undo}")


@app.command(rich_help_panel="Retain")
def undelete(context: typer.Context, ref: Reference) -> None:
    """Take a checkpoint, or its optimizer state, back from the trash."""
    registry = output.registry(context)
    checkpoint = registry.undelete(ref)
    say(f"{checkpoint} is back.")
    plan = registry.explain(f"{checkpoint.project}/{checkpoint.run}")
    if any(each.checkpoint.id == checkpoint.id for each in (*plan.removed, *plan.slimmed)):
        output.warn("The next pruning will take it again. Pin it, or change the policy.")


@app.command(rich_help_panel="Retain")
def trash(context: typer.Context, target: AnyTarget = None, as_json: Json = False) -> None:
    """List what is in the trash."""
    found = output.registry(context).trash(target)
    if as_json:
        output.print_json(found)
    elif found:
        output.table(
            ["CHECKPOINT", "PART", ">REMOVED", "WHY"],
            ([output.name(t.checkpoint), t.part, output.ago(t.removed), t.reason] for t in found),
        )
    else:
        say("The trash is empty.")


@app.command(rich_help_panel="Retain")
def audit(
    context: typer.Context,
    target: AnyTarget = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the last events.")] = 100,
    as_json: Json = False,
) -> None:
    """Show who removed, slimmed or pinned what, or changed a policy; and when, and why."""
    events = output.registry(context).audit(target, limit=limit)
    if as_json:
        output.print_json(events)
    elif events:
        output.table(
            [">TIME (UTC)", "WHO", "ACTION", "WHAT", "WHY"],
            (
                [
                    output.stamp(each.time),
                    each.actor,
                    each.action,
                    each.target + ("" if each.step is None else f"@{each.step}"),
                    each.reason,
                ]
                for each in events
            ),
        )
    else:
        say("Nothing has been removed, pinned or changed yet.")
