"""From a reference to the checkpoint that it names, or to why there is none."""

from collections.abc import Iterable

from tensorkeep.catalog import audit, checkpoints, policies, runs, scores, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint, Event
from tensorkeep.refs import Ranking, Reference, Target, did_you_mean, is_model_uri, parse_reference
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.policy import from_rules, rankings
from tensorkeep.retention.rules import ranked
from tensorkeep.tracking.mirror import Mirror


def parse(repo: Repository, mirror: Mirror, ref: str) -> Reference:
    """A `models:/` name becomes the id of the checkpoint that MLflow has under it."""
    if not is_model_uri(ref):
        return parse_reference(ref)
    return parse_reference(of_version(repo, mirror, ref)[0])


def of_version(repo: Repository, mirror: Mirror, ref: str) -> tuple[str, str | None]:
    """Of a `models:/` name: its checkpoint's `ref`, and the key that it was promoted with."""
    checkpoint_id, key = mirror.resolve(ref)
    row = repo.query(lambda tx: checkpoints.by_id(tx, checkpoint_id))
    if row is None:
        raise NotFoundError(
            f"{ref} points at the checkpoint {checkpoint_id}, which {repo.location.label} does "
            "not have. Check that this is the registry it was promoted from."
        )
    return row.checkpoint.ref, key


def resolve(tx: Tx, reference: Reference) -> Checkpoint:
    target = reference.run
    if reference.id is not None:
        return _by_id(tx, target, reference.id)
    if target.run is None:
        runs.check_project(tx, target.project)
        return _best_of_project(tx, target, reference.ranking or _ranking(tx, target))
    run = runs.get(tx, target)
    if reference.best:
        return _best(tx, target, reference.ranking or _ranking(tx, target))
    if found := checkpoints.newest(tx, run.id, reference.step):
        return found
    raise _absent(tx, target, reference.step)


def _by_id(tx: Tx, target: Target, checkpoint_id: str) -> Checkpoint:
    row = checkpoints.by_id(tx, checkpoint_id)
    if row and runs.answers_to(tx, row.run_id, target):
        return row.checkpoint
    if row is None and (event := audit.removal(tx, checkpoint_id)):
        raise _removed(event, "It has left the trash since.")
    runs.get(tx, target)
    raise no_such_id(target, checkpoint_id)


def no_such_id(target: Target, checkpoint_id: str) -> NotFoundError:
    return NotFoundError(f"No checkpoint with id {checkpoint_id} in {target}. {_listing(target)}")


def in_trash(tx: Tx, reference: Reference) -> Checkpoint:
    """For `undelete`: a step or an id; or, for the run alone, what it lost last."""
    if reference.id is not None or reference.best:
        return resolve(tx, reference)
    held = [e.item.checkpoint for e in trash.entries(tx, reference.run) if e.row.file is None]
    if matching := [each for each in held if reference.step in (None, each.step)]:
        return matching[-1]
    return resolve(tx, reference)


def _ranking(tx: Tx, target: Target) -> Ranking:
    """That of its policy. A project whose policy has none goes by its runs', if they agree."""
    every = policies.every(tx, target)
    stored = policies.of_run(every, target)
    for group in ([stored] if stored else [], [] if target.run else every.values()):
        rules = {repr(each.rules.get("best")): each.rules for each in group}.values()
        found = {first for each in rules for first in rankings(from_rules(each))[:1]}
        if len(found) == 1:
            return found.pop()
    raise InvalidInputError(
        f"The policy of {target} has no `best` rule, so say what is best, "
        f"as in {target.short}@best:val_loss:min."
    )


def _best(tx: Tx, target: Target, ranking: Ranking) -> Checkpoint:
    if not (saved := [row.checkpoint for row in checkpoints.live(tx, target)]):
        raise _absent(tx, target, None)
    if order := ranked(saved, ranking):
        return order[0]
    raise _unranked(target, ranking, {metric for each in saved for metric in each.metrics})


def _best_of_project(tx: Tx, project: Target, ranking: Ranking) -> Checkpoint:
    if row := checkpoints.by_id(tx, scores.best(tx, project, ranking) or ""):
        return row.checkpoint
    raise _unranked(project, ranking, scores.names(tx, project))


def _unranked(target: Target, ranking: Ranking, seen: Iterable[str]) -> NotFoundError:
    names = sorted(set(seen))
    hint = did_you_mean(ranking.metric, set(names) - {ranking.metric})
    listed = ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if names[20:] else "")
    return NotFoundError(
        f"No checkpoint of {target} has a value for {ranking.metric!r}. {hint and f'{hint} '}"
        f"Metrics seen: {listed or 'none'}; `save(metrics=…)` and `record` add them."
    )


def _listing(target: Target) -> str:
    return f"`tensorkeep ls {target.short}` lists all."


def _removed(event: Event, remedy: str) -> NotFoundError:
    what = f"Step {event.step}" if event.action == "remove" else "An attachment"
    return NotFoundError(
        f"{what} of {event.target} was removed on {event.time:%Y-%m-%d at %H:%M:%S} UTC "
        f"by {event.actor}: {event.reason}. {remedy}"
    )


def _absent(tx: Tx, target: Target, step: int | None) -> NotFoundError:
    if step is None:
        if event := audit.removal_of_step(tx, target, None):
            return NotFoundError(f"{target} has no checkpoint left. {_gone(tx, target, event)}")
        return NotFoundError(f"{target} has no checkpoint. `run.save` makes one.")
    if event := audit.removal_of_step(tx, target, step):
        return _gone(tx, target, event)
    steps = set(checkpoints.steps(tx, target).values())
    sides = (
        max((each for each in steps if each < step), default=None),
        min((each for each in steps if each > step), default=None),
    )
    near = [str(each) for each in sides if each is not None]
    hint = f"The nearest {'are' if len(near) > 1 else 'is'} {' and '.join(near)}; " if near else ""
    return NotFoundError(f"No checkpoint at step {step} in {target}. {hint}{_listing(target)}")


def _gone(tx: Tx, target: Target, event: Event) -> NotFoundError:
    row = checkpoints.by_id(tx, event.checkpoint_id or "")
    remedy = row and f"It is in the trash: `tensorkeep undelete {target.short}@{event.step}`."
    return _removed(event, remedy or _listing(target))
