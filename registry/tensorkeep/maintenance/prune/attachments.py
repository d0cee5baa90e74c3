"""Applying `samples_last`. It follows the pruning of checkpoints, whose steps it goes by."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tensorkeep.catalog import checkpoints, policies, runs, trash
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance.protection import Protection
from tensorkeep.records import Discard
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.policy import Keep
from tensorkeep.retention.samples import surplus


class _Surplus(NamedTuple):
    run: runs.RunRow
    version: str | None
    """That of the stored policy."""
    going: list[tuple[checkpoints.Row, Discard]]


def _find(
    tx: Tx,
    target: Target | None,
    keep: Keep | None,
    protection: Protection,
    leaving: Collection[str],
) -> Iterator[_Surplus]:
    every = {} if keep else policies.every(tx, target)
    if not (keep.samples_last if keep else any("samples_last" in p.rules for p in every.values())):
        return
    protection.look(tx)
    for run in runs.find(tx, target):
        stored = policies.of_run(every, run.target) if run.retention else None
        count = keep.samples_last if keep else stored and stored.rules.get("samples_last")
        if count and len(attached := checkpoints.attachments(tx, run.target)) > count:
            saved = checkpoints.steps(tx, run.target)
            found = surplus(attached, {saved[each] for each in saved.keys() - leaving}, count)
            rows = checkpoints.by_ids(tx, (each.attachment.id for each in found))
            pairs = ((rows[each.attachment.id], each) for each in found)
            if going := [(row, each) for row, each in pairs if protection.allows(row)]:
                yield _Surplus(run, stored.version if stored else None, going)


def explain(
    repo: Repository, target: Target | None, keep: Keep | None, leaving: Collection[str]
) -> list[Discard]:
    """What would go, once the checkpoints with the ids `leaving` have."""
    found = repo.query(lambda tx: [*_find(tx, target, keep, Protection(None), leaving)])
    return [discard for each in found for _, discard in each.going]


def prune(
    repo: Repository,
    target: Target | None,
    keep: Keep | None,
    protection: Protection,
    settled: str | None = None,
) -> list[Discard]:
    """`settled` is the version of a policy that has had its effect before, in routine pruning."""

    def change(tx: Tx) -> list[Discard]:
        found = [*_find(tx, target, keep, protection, ())]
        for run, version, going in found:
            brief = version is not None and version == settled
            trash.put(tx, "checkpoint", [(row, each.reason) for row, each in going], routine=brief)
            if version and checkpoints.newest(tx, run.id) is None:
                runs.update(tx, run.id, pruned_under=version)  # Else its checkpoints' pruning does.
        return [discard for each in found for _, discard in each.going]

    return repo.changed(change) if explain(repo, target, keep, ()) else []
