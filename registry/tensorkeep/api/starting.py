"""Starting or resuming a run: its name, owner, config and policy, in one transaction."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorkeep import configs
from tensorkeep.api import environment
from tensorkeep.catalog import messages, points, policies, runs
from tensorkeep.catalog.database import Tx
from tensorkeep.errors import InvalidInputError
from tensorkeep.maintenance.by_hand import check_keep
from tensorkeep.refs import Target, check_name, parse_run
from tensorkeep.retention.policy import Keep
from tensorkeep.store.layout import new_id
from tensorkeep.store.manifest import Label
from tensorkeep.tracking.mirror import active_run
from tensorkeep.vault.vault import Vault
from tensorkeep.weights.signature import Signature


@dataclass(frozen=True)
class Started:
    run_id: int
    target: Target
    token: str
    """Names this attempt, which owns the run until a later one takes it."""
    segment: int
    config: dict[Any, Any]
    signature: dict[str, Any] | None

    def label(self, step: int | None, metrics: dict[str, float], file: str | None = None) -> Label:
        run = self.target.run or ""
        return Label(self.target.project, run, step, metrics, self.config, self.signature, file)


def start(
    vault: Vault,
    name: str | None,
    project: str,
    config: Any,
    keep: Keep | None,
    resume: bool,
    signature: Signature | None,
    active: tuple[str, str] | None = None,
) -> Started:
    """`active` is the URI and id of an MLflow run to use in place of the caller's active one."""
    check_keep(keep)
    if signature is not None and not isinstance(signature, Signature):
        raise InvalidInputError(f"`signature` takes a Signature; got {signature!r:.80}.")
    given = configs.plain(config)
    naming = configs.naming(given) if name is None else None
    if name is None and naming is None and resume:
        raise InvalidInputError("resume=True needs the run's name, or a config with a `run_id`.")
    wanted = parse_run(naming.run_id if naming else "run" if name is None else name, project)
    numbered = naming is not None and naming.overwrite is False
    resume = resume or (naming is not None and naming.overwrite is True)
    token, facts, active = new_id(), environment.describe(), active or active_run()

    def choose(tx: Tx) -> Target:
        if resume and not numbered:
            return wanted
        if resume and (last := runs.last_numbered(tx, wanted)):
            return replace(wanted, run=last)
        free = runs.free_name(
            tx, wanted, bare=not numbered, taken=lambda n: numbered and Path(n).exists()
        )
        return replace(wanted, run=check_name(free, "run"))

    def change(tx: Tx) -> Started:
        if (run_id := runs.of_attempt(tx, token)) is None:
            vault.remember_mlflow(tx)
            target = choose(tx)
            run_id = (runs.find(tx, target) or [runs.create(tx, target, {})])[0].id
            stored, _ = runs.config_and_signature(tx, run_id)
            final = stored if config is None else configs.placed(given, target.run or "")
            runs.take_over(tx, run_id, token, final)
            runs.add_attempt(tx, run_id, token, final, facts)
            if signature:
                runs.update(tx, run_id, signature=signature.to_dict())
            if keep:
                policies.put(tx, target, keep.to_dict())
            messages.started(tx, run_id, active)
        segment = points.begin_segment(tx, run_id, None)
        target = runs.by_id(tx, run_id).target
        return Started(run_id, target, token, segment.id, *runs.config_and_signature(tx, run_id))

    vault.open(create=True)
    return vault.changed(change)
