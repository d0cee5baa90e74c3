"""Applying `samples_last`. It follows the pruning of checkpoints, whose steps it goes by."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tensorkeep.catalog import checkpoints, policies, runs, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance.protection import Protection
from tensorkeep.maintenance.prune.groups import retention_is_on
from tensorkeep.records import Discard
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.policy import Keep
from tensorkeep.retention.samples import surplus


class Surplus(NamedTuple):
    run: runs.RunRow
    version: str | None
    """That of the stored policy."""
    going: list[tuple[checkpoints.Row, Discard]]


def find(
    tx: Tx,
    target: Target | None,
    keep: Keep | None,
    protection: Protection,
    leaving: Collection[str],
    draft: policies.Draft | None = None,
) -> Iterator[Surplus]:
    """What goes from each run, once the checkpoints with the ids `leaving` have."""
    every = {} if keep else policies.every(tx, target, draft)
    if not (keep.samples_last if keep else any("samples_last" in p.rules for p in every.values())):
        return
    protection.look(tx)
    by_run = defaultdict(list)
    for each in checkpoints.attachments(tx, target):
        by_run[each.project, each.run].append(each)
    for run in runs.find(tx, target):
        stored = policies.of_run(every, run.target) if retention_is_on(run, draft) else None
        count = keep.samples_last if keep else stored and stored.rules.get("samples_last")
        if count and len(attached := by_run[run.project, run.name]) > count:
            saved = checkpoints.steps(tx, run.target)
            found = surplus(
                attached, {step for key, step in saved.items() if key not in leaving}, count
            )
            rows = checkpoints.by_ids(tx, (each.attachment.id for each in found))
            pairs = ((rows[each.attachment.id], each) for each in found)
            if going := [(row, each) for row, each in pairs if protection.allows(row)]:
                yield Surplus(run, stored.version if stored else None, going)


def discards(found: Iterable[Surplus]) -> list[Discard]:
    return [discard for each in found for _, discard in each.going]


def put_in_trash(tx: Tx, found: Iterable[Surplus], settled: str | None = None) -> None:
    """`settled` is the version of a policy that has had its effect before, in routine pruning."""
    for run, version, going in found:
        brief = version is not None and version == settled
        trash.put(tx, "checkpoint", [(row, each.reason) for row, each in going], routine=brief)
        if version and checkpoints.newest(tx, run.id) is None:
            runs.update(tx, run.id, pruned_under=version)  # Else its checkpoints' pruning does.


def explain(
    repo: Repository, target: Target | None, keep: Keep | None, leaving: Collection[str]
) -> list[Discard]:
    return repo.query(lambda tx: discards(find(tx, target, keep, Protection(None), leaving)))


def prune(
    repo: Repository,
    target: Target | None,
    keep: Keep | None,
    protection: Protection,
    settled: str | None = None,
) -> list[Discard]:
    def change(tx: Tx) -> list[Discard]:
        found = [*find(tx, target, keep, protection, ())]
        put_in_trash(tx, found, settled)
        return discards(found)

    return repo.changed(change) if explain(repo, target, keep, ()) else []
