"""Commands that decide what stays: policies, pruning, pins and the trash."""

import inspect
import shlex
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from tensorkeep.cli import output
from tensorkeep.cli.output import AnyTarget, Json, RefArgument, count, say
from tensorkeep.records import Event, Plan
from tensorkeep.retention.policy import Keep
from tensorkeep.units import format_size

app = typer.Typer()
policy = typer.Typer(help="Set, show or clear retention policies.", no_args_is_help=True)
app.add_typer(policy, name="policy", rich_help_panel="Retain")

_FATE_COLOURS = {"remove": "red", "slim": "yellow", "keep": "green"}
_in_order = attrgetter("project", "run", "created")
OneTarget = Annotated[str, typer.Argument(metavar="TARGET", help=output.TARGET)]


def _rule(kind: Any, text: str, metavar: str = "N") -> Any:
    option = typer.Option(help=text, metavar=metavar, rich_help_panel="Policy")
    return Annotated[kind | None, option]


_POLICY_OPTIONS = {
    "file": _rule(Path, "A YAML file with these names as keys.", "PATH"),
    "last": _rule(int, "Keep the last N saved."),
    "best": _rule(list[str], "Keep the best, as in val_loss:min. May repeat.", "RULE"),
    "top": _rule(int, "How many of the best to keep for each metric."),
    "every": _rule(int, "Keep the first in each span of N steps."),
    "within": _rule(str, "Keep all within this long of the newest, as in 2d.", "TIME"),
    "daily": _rule(int, "Keep the newest of each of the last N days."),
    "weekly": _rule(int, "Keep the newest of each of the last N weeks."),
    "optimizer_last": _rule(int, "Keep optimizer state only in the last N."),
    "idle": _rule(str, "After this long with no write, keep only the best.", "TIME"),
    "max_bytes": _rule(str, "Remove the oldest until it fits, as in 200GB.", "SIZE"),
    "best_runs": _rule(int, "Of a project's finished runs, only the best N keep checkpoints."),
    "samples_last": _rule(int, "Keep the last N attachments of each name."),
}


def _with_policy_options(command: Any) -> Any:
    """Show typer `_POLICY_OPTIONS` in place of the command's `**_`. `_keep` reads their values."""
    *own, _ = inspect.signature(command).parameters.values()
    options = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _POLICY_OPTIONS.items()
    )
    command.__signature__ = inspect.Signature([*own, *options])
    return command


def _keep(context: typer.Context) -> Keep | None:
    """The policy that the options give, if they give one. Flags override `--file`."""
    from tensorkeep.retention.policy_file import read_policy

    given = {field.name: context.params[field.name] for field in fields(Keep)}
    flags = {name: value for name, value in given.items() if value not in (None, (), [])}
    if path := context.params["file"]:
        return read_policy(Path(path), flags)
    return Keep(**flags) if flags else None


def _outcome(plan: Plan) -> str:
    slimmed = f" and slim {len(plan.slimmed):,}" if plan.slimmed else ""
    return f"remove {_removed(plan)}{slimmed}, freeing {format_size(plan.bytes_freed)}"


def _removed(plan: Plan) -> str:
    files = f" and {count(len(plan.attachments), 'attachment')}" if plan.attachments else ""
    return count(len(plan.removed), "checkpoint") + files


@policy.command("set")
@_with_policy_options
def set_policy(context: typer.Context, target: OneTarget, **_: object) -> None:
    """Store a policy. It takes effect at the next save, prune or scheduled pass."""
    registry, keep = output.registry(context), _keep(context) or Keep()
    registry.set_policy(target, keep)
    say(f"{target} now follows {keep!r}.")
    if not target.endswith("/") or registry.runs(target):
        plan = registry.explain(target)
        for warning in plan.warnings:
            output.warn(warning)
        if plan.removed or plan.slimmed or plan.attachments:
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
def clear_policy(context: typer.Context, target: OneTarget) -> None:
    """Take a policy away. A run then follows its project's, if there is one."""
    output.registry(context).set_policy(target, None)
    say(f"{target} has no policy of its own now.")


@app.command(rich_help_panel="Retain")
@_with_policy_options
def prune(
    context: typer.Context,
    target: AnyTarget = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan; change nothing.")
    ] = False,
    as_json: Json = False,
    **_: object,
) -> None:
    """Apply the stored policies, or one given here for this once. Removals go to the trash."""
    with output.progress("Planning" if dry_run else "Pruning"):
        plan = output.registry(context).prune(target, keep=_keep(context), dry_run=dry_run)
    if as_json:
        output.print_json(plan)
        return
    _print_plan(plan)
    if not (plan.removed or plan.slimmed or plan.attachments):
        say("Nothing to remove.")
    elif dry_run:
        say(f"This would {_outcome(plan)}. Nothing was changed.")
    else:
        say(
            f"Removed {_removed(plan)} and slimmed {len(plan.slimmed):,}. "
            "For 24 hours `tensorkeep undelete` undoes that; "
            f"then {format_size(plan.bytes_freed)} is freed."
        )


def _print_plan(plan: Plan) -> None:
    rows: list[list[output.Cell]] = [
        [
            output.short_name(d.checkpoint),
            Text(fate, _FATE_COLOURS[fate]),
            format_size(d.checkpoint.size),
            "; ".join(d.reasons),
        ]
        for fate, d in sorted(plan.fates(), key=lambda pair: _in_order(pair[1].checkpoint))
    ]
    for each in plan.attachments:
        file, fate = each.attachment, Text("remove", _FATE_COLOURS["remove"])
        name = output.attachment_name(f"{file.project}/{file.run}", file.step, file.name)
        rows.append([name, fate, format_size(file.size), each.reason])
    if rows:
        output.table(["CHECKPOINT", "FATE", ">SIZE", "WHY"], rows)
        say()
    for warning in plan.warnings:
        output.warn(warning)


@app.command(rich_help_panel="Retain")
def pin(context: typer.Context, ref: RefArgument) -> None:
    """Keep a checkpoint whatever the policy says."""
    say(f"Pinned {output.registry(context).pin(ref)}.")


@app.command(rich_help_panel="Retain")
def unpin(context: typer.Context, ref: RefArgument) -> None:
    """Leave a checkpoint to the policy again."""
    say(f"Unpinned {output.registry(context).unpin(ref)}.")


@app.command(rich_help_panel="Retain")
def audit(
    context: typer.Context,
    target: AnyTarget = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the last events.")] = 100,
    as_json: Json = False,
) -> None:
    """Show who removed, pinned, tagged or renamed what, or changed a policy; when, and why."""
    events = output.registry(context).audit(target, limit=limit)
    columns = [">TIME (UTC)", "WHO", "ACTION", "WHAT", "WHY"]
    empty = "Nothing has been removed, pinned or changed yet."
    output.listing(events, as_json, columns, _event_row, empty=empty)


def _event_row(event: Event) -> list[output.Cell]:
    what = event.target + ("" if event.step is None else f"@{event.step}")
    return [output.stamp(event.time), event.actor, event.action, what, event.reason]
