"""A change of policy: what it would do, and making it together with its removals."""

from functools import partial

from tensorkeep.catalog import audit, policies, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.cycles import without_cycle_collection
from tensorkeep.errors import PlanChangedError
from tensorkeep.maintenance.protection import Ask, Protection
from tensorkeep.maintenance.prune import attachments
from tensorkeep.maintenance.prune.apply import advise, carry_out, joined, leaving, with_bytes
from tensorkeep.maintenance.prune.groups import RunGroup, find_groups, some
from tensorkeep.records import Plan
from tensorkeep.refs import Target
from tensorkeep.repository.repository import Repository
from tensorkeep.retention.planner import fingerprint
from tensorkeep.retention.policy import Keep, check_fits


def store(tx: Tx, target: Target, keep: Keep | None) -> None:
    """Set or clear a policy. Setting one also turns retention on again after a rebuild."""
    if target.run:
        runs.get(tx, target)
    policies.put(tx, target, keep.to_dict() if keep else None)
    if keep and runs.set_retention(tx, target, True):
        audit.add(tx, "policy", target, "retention turned on")


def _exempt(tx: Tx, target: Target) -> dict[int, str]:
    """By id, the names of a project's runs that have a policy of their own."""
    own = () if target.run else policies.every(tx, target).keys() - {str(target)}
    found = runs.find(tx, target) if own else ()
    return {run.id: run.name for run in found if str(run.target) in own}


def _groups(tx: Tx, target: Target, draft: policies.Draft | None) -> list[RunGroup]:
    exempt = _exempt(tx, target)
    among = {run.id for run in runs.find(tx, target)} - exempt.keys() if exempt else None
    return find_groups(tx, target, among=among, draft=draft)


def _complete(
    tx: Tx, plan: Plan, target: Target, draft: policies.Draft | None
) -> list[attachments.Surplus]:
    """Add to a plan for checkpoints the attachments that go, and the runs that it leaves out."""
    exempt, removed = _exempt(tx, target), {each.checkpoint.id for each in plan.removed}
    found = attachments.find(tx, target, None, Protection(None), removed, draft)
    surplus = [each for each in found if each.run.id not in exempt]
    plan.attachments.extend(attachments.discards(surplus))
    if exempt:
        names = some(sorted(exempt.values()))
        plan.warnings.insert(0, f"Left out, having a policy of their own: {names}.")
    return surplus


def _advice(repo: Repository, draft: policies.Draft, protection: Protection) -> Plan:
    advised = advise(repo, partial(_groups, target=draft.target, draft=draft), protection)
    return joined((plan for _, plan in advised), draft.target)


def _draft(target: Target, keep: Keep | None) -> policies.Draft:
    check_fits(keep, target)
    return policies.Draft(target, keep.to_dict() if keep else None)


@without_cycle_collection()
def preview(repo: Repository, target: Target, keep: Keep | None, ask: Ask) -> Plan:
    """What `apply` would do now."""
    draft = _draft(target, keep)
    plan = _advice(repo, draft, Protection(ask))
    repo.query(lambda tx: _complete(tx, plan, target, draft))
    return with_bytes(repo, plan)


def apply(
    repo: Repository, target: Target, keep: Keep | None, expected: str | None, ask: Ask
) -> Plan:
    """Store the policy and prune by it in one transaction, if its plan has that fingerprint."""
    draft, protection = _draft(target, keep), Protection(ask)
    advised = set(leaving(_advice(repo, draft, protection)))

    def change(tx: Tx) -> Plan:
        before = policies.every(tx, target).get(str(target))
        store(tx, target, keep)
        protection.look(tx)
        groups = _groups(tx, target, None)
        done = joined([carry_out(tx, each, advised, protection, None) for each in groups], target)
        attachments.put_in_trash(tx, _complete(tx, done, target, None))
        # A repeat after a lost reply finds nothing left to do, which is no change of plan.
        idle = (before and before.rules) == draft.rules and not (leaving(done) or done.attachments)
        if expected not in (None, fingerprint(done)) and not idle:
            raise PlanChangedError(
                f"The plan for {target} has changed since its preview, so the policy and the "
                "checkpoints are as they were. Preview it again."
            )
        return done

    return with_bytes(repo, repo.changed(change))
