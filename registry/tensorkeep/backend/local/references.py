"""From a reference to the checkpoint that it names, or to why there is none."""

from tensorkeep.catalog import audit, checkpoints, policies, runs, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint
from tensorkeep.refs import Ranking, Reference, Target, is_model_uri, parse_reference
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.policy import from_rules, rankings
from tensorkeep.retention.rules import ranked
from tensorkeep.tracking.mirror import Mirror


def parse(repo: Repository, mirror: Mirror, ref: str) -> Reference:
    """A `models:/` name becomes the id of the checkpoint that MLflow has under it."""
    if not is_model_uri(ref):
        return parse_reference(ref)
    checkpoint_id = mirror.resolve(ref)
    row = repo.query(lambda tx: checkpoints.by_id(tx, checkpoint_id))
    if row is None:
        raise NotFoundError(
            f"{ref} points at the checkpoint {checkpoint_id}, which {repo.location.label} does "
            "not have. Check that this is the registry it was promoted from."
        )
    return parse_reference(row.checkpoint.ref)


def resolve(tx: Tx, reference: Reference) -> Checkpoint:
    target = reference.run
    run = runs.get(tx, target)
    if reference.id is not None:
        row = checkpoints.by_id(tx, reference.id)
        if row and row.run_id == run.id:
            return row.checkpoint
    elif reference.best:
        return _best(tx, target, reference.ranking or _ranking(tx, target))
    elif found := checkpoints.newest(tx, run.id, reference.step):
        return found
    raise _absent(tx, reference)


def in_trash(tx: Tx, reference: Reference) -> Checkpoint:
    """For `undelete`: a step or an id; or, for the run alone, what it lost last."""
    if reference.id is not None or reference.best:
        return resolve(tx, reference)
    held = [entry.item.checkpoint for entry in trash.entries(tx, reference.run)]
    if matching := [each for each in held if reference.step in (None, each.step)]:
        return matching[-1]
    return resolve(tx, reference)


def _ranking(tx: Tx, target: Target) -> Ranking:
    stored = policies.governing(tx, target)
    if found := rankings(from_rules(stored.rules)) if stored else None:
        return found[0]
    raise InvalidInputError(
        f"The policy of {target} has no `best` rule, so say what is best, "
        f"as in {target.short}@best:val_loss:min."
    )


def _best(tx: Tx, target: Target, ranking: Ranking) -> Checkpoint:
    saved = [row.checkpoint for row in checkpoints.live(tx, target)]
    if order := ranked(saved, ranking):
        return order[0]
    seen = sorted({metric for each in saved for metric in each.metrics})
    raise NotFoundError(
        f"No checkpoint of {target} has a value for {ranking.metric!r}. "
        f"Metrics seen: {', '.join(seen) or 'none'}; `save(metrics=…)` and `record` add them."
    )


def _absent(tx: Tx, reference: Reference) -> NotFoundError:
    target, step = reference.run, reference.step
    listing = f"`tensorkeep ls {target.short}` lists all."
    if step is None and reference.id is None:
        return NotFoundError(f"{target} has no checkpoint. `run.save` makes one.")
    if event := audit.removal(tx, target, step=step, checkpoint_id=reference.id):
        row = checkpoints.by_id(tx, event.checkpoint_id or "")
        remedy = row and f"It is in the trash: `tensorkeep undelete {target.short}@{event.step}`."
        return NotFoundError(
            f"Step {event.step} of {target} was removed on {event.time:%Y-%m-%d at %H:%M:%S} UTC "
            f"by {event.actor}: {event.reason}. {remedy or listing}"
        )
    if step is None:
        return NotFoundError(f"No checkpoint with id {reference.id} in {target}. {listing}")
    steps = {row.checkpoint.step for row in checkpoints.live(tx, target)}
    sides = (
        max((each for each in steps if each < step), default=None),
        min((each for each in steps if each > step), default=None),
    )
    near = [str(each) for each in sides if each is not None]
    hint = f"The nearest {'are' if len(near) > 1 else 'is'} {' and '.join(near)}; " if near else ""
    return NotFoundError(f"No checkpoint at step {step} in {target}. {hint}{listing}")
